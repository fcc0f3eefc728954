#!/busybox sh
# The guest's first process. It lays a writable layer over the host's files and has systemd
# run the tests there.
set -e
/busybox mkdir -p /bin /host /layer /new /dev
/busybox --install -s /bin
for module in /modules/*.ko; do
    # A driver for hardware that the guest lacks may decline to load.
    insmod "$module" 2>/dev/null || true
done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs none /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work none /new
mount -t proc none /new/proc
mount -t sysfs none /new/sys
mount -t cgroup2 none /new/sys/fs/cgroup
mount -t devtmpfs none /new/dev
mkdir -p /new/dev/shm /new/dev/pts
mount -t tmpfs none /new/dev/shm
mount -t devpts none /new/dev/pts
mount -t tmpfs none /new/run
ip link set lo up
cp /busybox /tests /new/run
rm -f /new/etc/fstab /new/.dockerenv /new/usr/sbin/policy-rc.d
# The first would empty /tmp, where the checkout may be. The second has no network.
for unit in systemd-tmpfiles-setup systemd-timesyncd; do
    ln -sf /dev/null "/new/etc/systemd/system/$unit.service"
done
cat > /new/etc/systemd/system/rocprofsys-tests.service <<'UNIT'
[Service]
ExecStart=/bin/sh -c 'sh /run/tests; echo "rocprofsys-guest-verdict: $$?"; /run/busybox poweroff -f'
StandardOutput=tty
TTYPath=/dev/console
TasksMax=infinity
UNIT
exec switch_root /new /lib/systemd/systemd
