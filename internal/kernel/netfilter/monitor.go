package netfilter

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// A Monitor hears of every change that is committed to nftables.
type Monitor struct{ conn *Conn }

// An Edit is a change to one object of a table.
type Edit struct {
	// Port is the socket that made the change.
	Port   uint32
	Family uint8
	Table  string
	// Chain is set for a chain or a rule.
	Chain string
}

// NewMonitor starts to collect changes.
func NewMonitor() (*Monitor, error) {
	conn, err := Dial()
	if err != nil {
		return nil, err
	}
	if err := conn.conn.JoinGroup(unix.NFNLGRP_NFTABLES); err != nil {
		return nil, errors.Join(fmt.Errorf("subscribing to nftables changes: %w", err), conn.Close())
	}
	return &Monitor{conn}, nil
}

// Ignore has the kernel discard the changes made through one socket, in place of any earlier one.
func (m *Monitor) Ignore(port uint32) error {
	const portOffset = 12
	// A filter loads in network byte order; the header is in the host's.
	loaded := binary.BigEndian.Uint32(binary.NativeEndian.AppendUint32(nil, port))
	filter, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: portOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: loaded, SkipFalse: 1},
		bpf.RetConstant{Val: 0},
		bpf.RetConstant{Val: 1<<32 - 1},
	})
	if err != nil {
		return err
	}
	return m.conn.conn.SetBPF(filter)
}

// Without runs a large write with the monitor deaf. For as long as anyone listens, the kernel builds
// a notification of each object under its lock, which for a large write takes several times as long
// as the write itself, and a page of memory for each.
func (m *Monitor) Without(write func() error) error {
	if err := m.conn.conn.LeaveGroup(unix.NFNLGRP_NFTABLES); err != nil {
		return err
	}
	err := write()
	return errors.Join(err, m.conn.conn.JoinGroup(unix.NFNLGRP_NFTABLES))
}

// Listen calls edited for each change, and lost when some were missed, until ctx ends.
func (m *Monitor) Listen(ctx context.Context, edited func(Edit), lost func()) error {
	defer context.AfterFunc(ctx, func() { _ = m.Close() })()
	for {
		b, err := m.conn.receive(true)
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, unix.ENOBUFS):
			lost()
		case err != nil:
			return fmt.Errorf("listening for nftables changes: %w", err)
		}
		for msg := range messages(b) {
			// Every kind of object has its table as attribute 1.
			e := Edit{Port: msg.Port, Family: msg.Family(), Table: msg.Attrs().Get(unix.NFTA_TABLE_NAME).Text()}
			switch msg.Type {
			case Nftables(unix.NFT_MSG_NEWGEN):
				continue
			case Nftables(unix.NFT_MSG_NEWCHAIN), Nftables(unix.NFT_MSG_DELCHAIN):
				e.Chain = msg.Attrs().Get(unix.NFTA_CHAIN_NAME).Text()
			case Nftables(unix.NFT_MSG_NEWRULE), Nftables(unix.NFT_MSG_DELRULE):
				e.Chain = msg.Attrs().Get(unix.NFTA_RULE_CHAIN).Text()
			default: // it is in no chain
			}
			edited(e)
		}
	}
}

// Close stops the monitor.
func (m *Monitor) Close() error { return m.conn.Close() }
