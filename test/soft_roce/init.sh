#!/bin/busybox sh
# The guest's first process. It makes two soft-RoCE adapters with a wire between them, and runs the
# checks.
/bin/busybox --install -s /bin
export PATH=/tree/bin:/bin HOME=/tmp
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
chmod 1777 /tmp
stty -F /dev/ttyS1 -opost
exec </dev/null >/dev/ttyS1 2>&1

ip=/tree/bin/ip # busybox's shell prefers its own, whatever PATH says

# Both ends are in one namespace, so each must accept packets from an address of this host.
add_adapter() {
    echo 1 >"/proc/sys/net/ipv4/conf/veth$1/accept_local" &&
        $ip address add "192.0.2.$(($1 + 1))/24" dev "veth$1" &&
        rdma link add "rxe$1" type rxe netdev "veth$1" &&
        timeout 30 sh -c "until rdma link show rxe$1/1 | grep -q ACTIVE &&
            grep -qs ffff:c000: /sys/class/infiniband/rxe$1/ports/1/gids/[0-3]; do sleep 0.1; done"
}

xargs modprobe -a </etc/modules &&
    $ip link set lo up &&
    $ip link add veth0 mtu 4200 type veth peer name veth1 mtu 4200 &&
    $ip link set veth0 up && $ip link set veth1 up &&
    add_adapter 0 && add_adapter 1 && chmod 666 /dev/infiniband/* &&
    sh /checks.sh
status=$?
stty -F /dev/ttyS1 -opost # waits for the output to drain
echo $status >/dev/ttyS2
poweroff -f
