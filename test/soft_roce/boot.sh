#!/bin/bash
# Runs checks.sh in an emulated guest with Debian's kernel, which has soft-RoCE (rdma_rxe). The guest
# has no network device, and needs neither KVM nor a module on this host.
# Needs Debian on x86-64, with qemu-system-x86 and busybox-static. Usage: boot.sh BUILD [SCRIPT]
set -euo pipefail
build=$(realpath "$1") here=$(realpath "$(dirname "$0")")
guest=$build/guest libs=/usr/lib/x86_64-linux-gnu
kernel=$guest/kernel root=$guest/root

# The kernel's package is unpacked, since installing it would touch this host's boot files.
if [ ! -e "$kernel" ]; then
    rm -rf "$guest"
    mkdir -p "$guest"
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
    (cd "$guest" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package")
    dpkg -x "$guest"/*.deb "$kernel.part"
    busybox depmod -b "$kernel.part" "$(ls "$kernel.part/lib/modules")"
    mv "$kernel.part" "$kernel"
fi
release=$(ls "$kernel/lib/modules")

rm -rf "$root" "$guest/status"
mkdir -p "$root"/{bin,dev,etc/libibverbs.d,lib/modules/"$release",lib64,proc,sys,tmp,tree/{bin,lib},$libs/libibverbs}
cp "$(command -v busybox)" "$root/bin"
cp "$(command -v ip)" "$(command -v rdma)" "$build"/bin/{warpbell,moe} "$build/test/conformance" "$root/tree/bin"
cp -a "$build"/lib/*.so* "$root/tree/lib"
cp "$here/init.sh" "$root/init"
cp "${2:-$here/checks.sh}" "$root/checks.sh"
echo "driver rxe" >"$root/etc/libibverbs.d/rxe.driver"
printf '%s\n' 'root:x:0:0::/tmp:/bin/sh' 'user:x:1000:1000::/tmp:/bin/sh' >"$root/etc/passwd"
echo '127.0.0.1 localhost' >"$root/etc/hosts"

# These libraries are opened at run time, so ldd does not name them.
cp -L $libs/{libibverbs,libmlx5,libfabric,libgcc_s}.so.1 "$root/$libs"
cp -L $libs/libibverbs/librxe-rdmav*.so "$root/$libs/libibverbs"
cp -L /lib64/ld-linux-x86-64.so.2 "$root/lib64"
find "$root"/{usr,tree} -type f -exec ldd {} + | awk '$3 ~ /^\/(usr\/)?lib\// { print $3 }' | sort -u |
    xargs cp -L -t "$root/$libs"

# rdma_rxe asks for crc32 only once it runs.
for module in crc32_generic veth ib_uverbs rdma_ucm rdma_rxe; do
    echo $module >>"$root/etc/modules"
    grep -E "^[^:]*/${module//_/[-_]}\.ko[^:]*:" "$kernel/lib/modules/$release/modules.dep" | tr -d : | tr ' ' '\n'
done | sort -u | (cd "$kernel/lib/modules/$release" && xargs cp --parents -t "$root/lib/modules/$release")
busybox depmod -b "$root" "$release"

chmod -R a+rX "$root"
chmod +x "$root/init"
(cd "$root" && find . | busybox cpio -o -H newc -R 0:0 2>/dev/null) >"$guest/initramfs"

# Three serial ports keep the kernel's messages, the output and the exit status apart.
timeout -k 5 600 qemu-system-x86_64 -accel tcg,thread=multi -cpu qemu64 -smp 2 -m 2048 \
    -nodefaults -no-user-config -nic none -display none -no-reboot \
    -serial "file:$guest/console" -serial stdio -serial "file:$guest/status" \
    -kernel "$kernel/boot/vmlinuz-$release" -initrd "$guest/initramfs" \
    -append "console=ttyS0 loglevel=5 panic=-1 mitigations=off cryptomgr.notests no_timer_check" </dev/null || true

status=$(tr -dc 0-9 <"$guest/status")
if [ -z "$status" ]; then
    tail -n 40 "$guest/console" >&2
    echo "The guest crashed, or ran out of time." >&2
fi
exit "${status:-1}"
