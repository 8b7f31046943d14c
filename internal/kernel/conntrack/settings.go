package conntrack

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/internal/kernel/sysctl"
)

// Settings are the table's sysctls. A zero leaves one alone.
type Settings struct {
	Max                          int
	Established, CloseWait       time.Duration
	UDPTimeout, UDPStreamTimeout time.Duration
	BeLiberal                    bool
}

const sysctlPrefix = "net/netfilter/nf_conntrack_"

// Apply sets as many of the sysctls as it can.
func (s Settings) Apply() (err error) {
	loadModule()
	liberal := 0
	if s.BeLiberal {
		liberal = 1
	}
	for _, setting := range []struct {
		name  string
		value int
	}{
		{"tcp_timeout_established", int(s.Established / time.Second)},
		{"tcp_timeout_close_wait", int(s.CloseWait / time.Second)},
		{"udp_timeout", int(s.UDPTimeout / time.Second)},
		{"udp_timeout_stream", int(s.UDPStreamTimeout / time.Second)},
		{"tcp_be_liberal", liberal},
	} {
		if setting.value > 0 {
			err = errors.Join(err, sysctl.Set(sysctlPrefix+setting.name, setting.value))
		}
	}
	if s.Max > 0 {
		err = errors.Join(err, resize(s.Max))
	}
	return err
}

// loadModule asks conntrack for its statistics, which loads it: until then it has no sysctls. If that
// fails, so does setting them.
func loadModule() {
	conn, err := netfilter.Dial()
	if err != nil {
		return
	}
	defer conn.Close()
	_, _ = count(conn)
}

// resize changes the hash table only if it could change the limit. Both are the whole machine's,
// and only the limit is read-only from other network namespaces.
func resize(limit int) error {
	if err := sysctl.Set(sysctlPrefix+"max", limit); err != nil {
		return err
	}
	const hashSize = "/sys/module/nf_conntrack/parameters/hashsize"
	text, err := os.ReadFile(hashSize)
	if err != nil {
		return err
	}
	if buckets, _ := strconv.Atoi(strings.TrimSpace(string(text))); buckets >= limit/4 {
		return nil
	}
	return os.WriteFile(hashSize, []byte(strconv.Itoa(limit/4)), 0)
}

// Liberal reports whether conntrack accepts TCP packets that are out of window.
func Liberal() bool {
	value, err := sysctl.Get(sysctlPrefix + "tcp_be_liberal")
	return err == nil && value != 0
}
