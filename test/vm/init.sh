#!/bin/sh
# The first process of the virtual machine. The kernel's command line has the tests to run, as the variables
# without_sctp and with_sctp.
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
ulimit -n 1048576
export PATH=/lab/bin:/usr/sbin:/usr/bin HOME=/root CI=true
export WAKEPROXY_LAB_ROOT=/lab WAKEPROXY_BINARY=/lab/bin/wakeproxy XTABLES_LOCKFILE=/run/xtables.lock KUBECONFIG=/dev/null
echo "Linux $(uname -r)"

status=0
modprobe br_netfilter || status=1
run() {
	[ -z "$1" ] || unshare --net e2e.test -test.v -test.parallel 1 -test.timeout 90m -vm -test.run "$1" || status=1
}
# The scenarios speak SCTP on raw sockets, and a kernel that has the protocol would answer them with an ABORT.
run "${without_sctp:-}"
modprobe sctp || status=1
run "${with_sctp:-}"

echo "the tests ended with status $status"
echo o >/proc/sysrq-trigger
sleep 60
