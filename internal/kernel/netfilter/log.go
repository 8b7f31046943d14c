package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// The numbers of linux/netfilter/nfnetlink_log.h.
const (
	logPacket = Type(unix.NFNL_SUBSYS_ULOG << 8)
	logConfig = Type(unix.NFNL_SUBSYS_ULOG<<8 | 1)

	logCommand, logCopy, logBatchLength = 1, 2, 5
	loggedPayload                       = 9
)

// A Log is the socket of a netfilter log group.
type Log struct{ conn *Conn }

// OpenLog binds a group, which then tells the first copied bytes of each packet at once.
func OpenLog(group uint16, copied uint32) (*Log, error) {
	conn, err := Dial()
	if err != nil {
		return nil, err
	}
	var binding Buffer
	start := binding.Begin(logConfig, unix.NLM_F_ACK, unix.AF_UNSPEC, group)
	binding.Bytes(logCommand, []byte{bind})
	binding.Bytes(logCopy, append(binary.BigEndian.AppendUint32(nil, copied), copyPacket, 0))
	binding.Uint32(logBatchLength, 1)
	binding.End(start)
	if err := conn.subscribe(binding); err != nil {
		return nil, errors.Join(fmt.Errorf("binding netfilter log group %d, which another program may have: %w", group, err), conn.Close())
	}
	return &Log{conn}, nil
}

// Listen passes on the start of each packet, which is valid only during the call, until the log is closed.
func (l *Log) Listen(logged func([]byte)) {
	l.conn.listen(func(m Message) {
		if m.Type == logPacket {
			logged(m.Attrs().Get(loggedPayload))
		}
	})
}

// Close ends Listen.
func (l *Log) Close() error { return l.conn.Close() }
