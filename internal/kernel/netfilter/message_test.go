package netfilter

import (
	"bytes"
	"slices"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func sample() (b Buffer) {
	b.Text(1, "odd")
	nested := b.Open(2)
	b.Bytes(1, []byte{7})
	b.Uint32(2, 0x01020304)
	b.Close(nested)
	b.Uint64(3, 1<<40)
	b.Text(1, "second")
	return b
}

func TestAttributesAreEncodedAsTheLibraryDoes(t *testing.T) {
	e := netlink.NewAttributeEncoder()
	e.String(1, "odd")
	e.Nested(2, func(e *netlink.AttributeEncoder) error {
		e.Uint8(1, 7)
		e.Bytes(2, []byte{1, 2, 3, 4})
		return nil
	})
	e.Bytes(3, []byte{0, 0, 1, 0, 0, 0, 0, 0})
	e.String(1, "second")
	want, err := e.Encode()
	if got := sample(); err != nil || !bytes.Equal(got, want) {
		t.Errorf("got  %x\nwant %x (%v)", got, want, err)
	}
}

func TestAttributesAreDecoded(t *testing.T) {
	a := Attrs(sample())
	if got := a.Get(1).Text(); got != "odd" {
		t.Errorf("the first text is %q", got)
	}
	got := []uint64{a.Get(2).Get(1).Uint(), a.Get(2).Get(2).Uint(), a.Get(3).Uint(), a.Get(9).Get(1).Uint()}
	if want := []uint64{7, 0x01020304, 1 << 40, 0}; !slices.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
}

func TestWhatIsCutShortIsLeftOut(t *testing.T) {
	var b Buffer
	for range 2 {
		start := b.Begin(Nftables(unix.NFT_MSG_NEWTABLE), 0, unix.NFPROTO_IPV6, 0)
		b = append(b, sample()...)
		b.End(start)
	}
	for length := range len(b) + 1 {
		whole := slices.Collect(messages(b[:length]))
		if want := length / (len(b) / 2); len(whole) != want {
			t.Errorf("%d bytes gave %d messages, want %d", length, len(whole), want)
		}
		for _, m := range whole {
			if m.Type != Nftables(unix.NFT_MSG_NEWTABLE) || m.Family() != unix.NFPROTO_IPV6 || !bytes.Equal(m.Attrs(), sample()) {
				t.Errorf("%d bytes gave %+v", length, m)
			}
		}
	}
	a := Attrs(sample())
	for length := range len(a) {
		if value := a[:length].Get(3); value != nil && value.Uint() != 1<<40 {
			t.Errorf("%d bytes gave a part of a number: %x", length, value)
		}
	}
}

func TestALengthThatWouldWrapPanics(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("it did not panic")
		}
	}()
	var b Buffer
	start := b.Open(1)
	b.Bytes(1, make([]byte, 40<<10))
	b.Bytes(1, make([]byte, 40<<10))
	b.Close(start)
}
