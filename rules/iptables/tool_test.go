package iptables

import (
	"errors"
	"strings"
	"testing"
)

func TestOnlyAMissingCapabilityIsBlamedOnOne(t *testing.T) {
	const notLoaded = "modprobe: ERROR: could not insert 'ip6_tables': Operation not permitted\n"
	const cannot = "ip6tables v1.8.9 (legacy): can't initialize ip6tables table `nat': "
	for stderr, want := range map[string]bool{
		notLoaded + cannot + "Table does not exist (do you need to insmod?)\n": false,
		notLoaded + cannot + "Permission denied (you must be root)\n":          true,
		cannot + "Permission denied (you must be root)\n":                      true,
	} {
		got := failure("ip6tables-legacy", errors.New("exit status 3"), stderr, nil).Error()
		if strings.Contains(got, "CAP_NET_ADMIN") != want || !strings.Contains(got, oneLine(stderr)) {
			t.Errorf("for %q, the error is %q", stderr, got)
		}
	}
}
