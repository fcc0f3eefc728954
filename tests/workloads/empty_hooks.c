// Holds programs that do nothing on the two scheduler tracepoints: the least that any tracer of
// waits and wakers costs the host.
#include "workload.h"

#include <linux/bpf.h>

static void attach(const char *tracepoint) {
    struct bpf_insn return_zero[] = {{.code = BPF_ALU64 | BPF_MOV | BPF_K}, {.code = BPF_JMP | BPF_EXIT}};
    union bpf_attr load = {0}, open = {0};
    load.prog_type = BPF_PROG_TYPE_RAW_TRACEPOINT;
    load.insns = (long)return_zero, load.insn_cnt = 2, load.license = (long)"GPL";
    open.raw_tracepoint.name = (long)tracepoint;
    open.raw_tracepoint.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
    CHECK(syscall(SYS_bpf, BPF_RAW_TRACEPOINT_OPEN, &open, sizeof open) >= 0);
}

int main(void) {
    attach("sched_switch"), attach("sched_waking");
    ready();
    return 0;
}
