// An MPI job in which rank 1 does three times the work.
#include "workload.h"

#include <mpi.h>

int main(int argc, char **argv) {
    int rank, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    // A rank is not the launched program, so its probes come a moment after it starts.
    sleep_ms(1000);
    REPEAT(25) {
        for (long end = now_ns() + (rank ? 30 : 10) * 1000000L; now_ns() < end;) {}
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
