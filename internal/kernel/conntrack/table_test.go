package conntrack

import (
	"testing"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
)

func FuzzParseFlow(f *testing.F) {
	var b netfilter.Buffer
	tuple := b.Open(attrOriginal)
	ips := b.Open(tupleIP)
	b.Bytes(1, []byte{10, 244, 1, 2})
	b.Bytes(2, []byte{10, 96, 0, 10})
	b.Close(ips)
	b.Close(tuple)
	b.Uint32(attrStatus, statusDNAT)
	if flow := parseFlow(netfilter.Attrs(b)); flow.Address.IP.String() != "10.96.0.10" || flow.Client.Addr().String() != "10.244.1.2" || !flow.Translated || flow.Answered {
		f.Errorf("%+v", flow)
	}
	f.Add([]byte(b))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		flow := parseFlow(encoded)
		request := flow.deletion()
		const headers = 20
		if again := parseFlow(netfilter.Attrs(request[headers:])); again.ID != flow.ID {
			t.Errorf("the request to delete flow %d names %d", flow.ID, again.ID)
		}
	})
}
