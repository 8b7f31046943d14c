package ipvs

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"

	"github.com/cloudflare/ipvs"

	"github.com/wakeproxy/wakeproxy/internal/kernel/host"
	"github.com/wakeproxy/wakeproxy/rules"
)

// A table is kube-proxy's part of the kernel's virtual servers.
type table struct {
	client  ipvs.Client
	servers map[rules.Address]ipvs.Service
}

// openTable takes a virtual server for kube-proxy's only on evidence. The agent may not have been told of other
// programs' ranges, and kube-proxy may have had some of its own in them.
func openTable(bound routes, others []netip.Prefix) (*table, error) {
	listed, err := listedFrontends()
	if err != nil {
		return nil, err
	}
	client, err := ipvs.New()
	if err != nil {
		return nil, err
	}
	t := &table{client, map[rules.Address]ipvs.Service{}}
	all, err := client.Services()
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		t.close()
		return nil, err
	}
	local := host.Addresses()
	for _, s := range all {
		at := rules.Address{IP: s.Address, Protocol: rules.Protocol(s.Protocol), Port: s.Port}
		_, isBound := bound[at.IP]
		isNodePort := listed[at.AsNodePort()] && rules.Has(local, at.IP)
		// kube-proxy lists a server only after it has made it, and may have ended in between.
		if listed[at] || isNodePort || isBound && !rules.Contains(others, at.IP) {
			t.servers[at] = s.Service
		}
	}
	return t, nil
}

func (t *table) close() {
	if closer, ok := t.client.(io.Closer); ok {
		_ = closer.Close()
	}
}

func (t *table) keepOnly(busy, served map[rules.Address]bool) (err error) {
	for at, server := range t.servers {
		if !busy[at] {
			err = t.client.RemoveService(server)
		} else if !served[at] && !served[at.AsNodePort()] {
			err = t.quiesce(server)
		}
		if err != nil {
			return fmt.Errorf("virtual server %s: %w", at, err)
		}
	}
	return nil
}

// quiesce has the server of a Service that has been deleted refuse new connections, which no rule takes from it.
// Others keep their weights: kube-proxy restores those only when it starts.
func (t *table) quiesce(server ipvs.Service) error {
	destinations, err := t.client.Destinations(server)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	for _, d := range destinations {
		if d.Weight > 0 {
			d.Weight = 0
			err = errors.Join(err, t.client.UpdateDestination(server, d.Destination))
		}
	}
	return err
}
