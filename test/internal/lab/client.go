package lab

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/wakeproxy/wakeproxy/rules"
)

// The protocols.
const (
	TCP  = rules.TCP
	UDP  = rules.UDP
	SCTP = rules.SCTP
)

// An Outcome is what a client saw.
type Outcome string

// The outcomes.
const (
	Answered Outcome = "answered"
	Refused  Outcome = "refused"
	Dropped  Outcome = "dropped"
	// Untouched is a packet that reached the router, untranslated.
	Untouched Outcome = "untouched"
	// Broken is anything else, such as a connection that was made and then reset.
	Broken Outcome = "broken"
)

// A Result is how one connection went.
type Result struct {
	Outcome Outcome
	// Server is who answered, Seen is who it took the client for, and Port is the client's own.
	Server, Seen netip.AddrPort
	Port         uint16
	Err          error
}

func (r Result) String() string {
	if r.Outcome == Answered {
		return fmt.Sprintf("answered by %s, which saw %s", r.Server, r.Seen)
	}
	return fmt.Sprintf("%s (%v)", r.Outcome, r.Err)
}

// Is returns an error unless the connection had an outcome.
func (r Result) Is(want Outcome) error {
	if r.Outcome != want {
		return fmt.Errorf("the connection was %s; want it %s", r, want)
	}
	return nil
}

// By returns an error unless an endpoint, or its twin, answered.
func (r Result) By(ip string) error {
	if r.Outcome != Answered || Six(r.Server.Addr()) != Six(netip.MustParseAddr(ip)) {
		return fmt.Errorf("the connection was %s; want an answer from %s", r, ip)
	}
	return nil
}

// A Client makes connections from a host.
type Client struct {
	*Host
	// From and Port are the source, if it matters. From may be in either family.
	From netip.Addr
	Port uint16
	// Timeout is by default shorter than TCP's first retry.
	Timeout time.Duration
	// OneSYN fails a TCP connection that had to send its SYN again.
	OneSYN bool
}

// WithOneSYN returns the client for traffic of which no SYN may be lost.
func (c Client) WithOneSYN() Client {
	c.OneSYN = true
	return c
}

// Waiting returns the client with another timeout.
func (c Client) Waiting(timeout time.Duration) Client {
	c.Timeout = timeout
	return c
}

// Patient returns a client that waits for a wake.
func (c Client) Patient() Client { return c.Waiting(Patience) }

// At reads an address such as 10.96.0.10:80.
func At(text string) netip.AddrPort { return netip.MustParseAddrPort(text) }

// Twins returns an IPv4 address such as 10.96.0.10:80, and its twin.
func Twins(text string) []netip.AddrPort {
	at := At(text)
	return []netip.AddrPort{at, netip.AddrPortFrom(Six(at.Addr()), at.Port())}
}

func (c Client) source(to netip.AddrPort) netip.Addr {
	if to.Addr().Is6() {
		return Six(c.From)
	}
	return c.From
}

// Address returns the address that the client has towards a server.
func (c Client) Address(to netip.AddrPort) netip.Addr {
	c.From = cmp.Or(c.From, c.IP)
	return c.source(to)
}

func (c Client) deadline() time.Time { return time.Now().Add(cmp.Or(c.Timeout, 900*time.Millisecond)) }

// Dial opens a TCP or UDP socket, whose deadline is the client's.
func (c Client) Dial(protocol rules.Protocol, to netip.AddrPort) (conn net.Conn, err error) {
	dialer := net.Dialer{Deadline: c.deadline(), KeepAlive: -1}
	if from := netip.AddrPortFrom(c.source(to), c.Port); from != (netip.AddrPort{}) && protocol == TCP {
		dialer.LocalAddr = &net.TCPAddr{IP: from.Addr().AsSlice(), Port: int(c.Port)}
	} else if from != (netip.AddrPort{}) {
		dialer.LocalAddr = &net.UDPAddr{IP: from.Addr().AsSlice(), Port: int(c.Port)}
	}
	c.Do(func() { conn, err = dialer.Dial(protocol.String(), to.String()) })
	if err != nil {
		return nil, err
	}
	if tcp, ok := conn.(*net.TCPConn); ok && !to.Addr().IsLoopback() && HasResent(tcp) {
		c.resentSYNs.Add(1)
		if c.OneSYN {
			return nil, errors.Join(errors.New("its first SYN was lost"), conn.Close())
		}
	}
	return conn, conn.SetDeadline(dialer.Deadline)
}

// HasResent reports whether a connection has sent anything again. For a new one, that is its SYN.
func HasResent(conn *net.TCPConn) (resent bool) {
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO)
			resent = err != nil || info.Total_retrans > 0
		})
	}
	return resent || err != nil
}

// Try makes one connection.
func (c Client) Try(protocol rules.Protocol, to netip.AddrPort) Result {
	if protocol == SCTP {
		return resultOf(c.trySCTP(to, c.deadline()))
	}
	conn, err := c.Dial(protocol, to)
	if err != nil {
		return resultOf(0, nil, err)
	}
	defer conn.Close()
	if protocol == UDP {
		r, _ := Ask(conn, "?")
		return r
	}
	return Greeting(conn)
}

// Start makes one connection in the background.
func (c Client) Start(protocol rules.Protocol, to netip.AddrPort) <-chan Result {
	result := make(chan Result, 1)
	go func() { result <- c.Try(protocol, to) }()
	return result
}

// Greeting reads what a TCP server says first.
func Greeting(conn net.Conn) Result {
	line, err := bufio.NewReaderSize(conn, 128).ReadBytes('\n')
	return resultOf(At(conn.LocalAddr().String()).Port(), line, err)
}

// Ask sends a datagram, and returns the next reply with what it echoes.
func Ask(conn net.Conn, text string) (Result, string) {
	// A rule of this very host that drops or refuses the datagram fails the write.
	if _, err := io.WriteString(conn, text); err != nil && !errors.Is(err, syscall.EPERM) {
		return resultOf(0, nil, err), ""
	}
	return Hear(conn)
}

// Hear returns the next reply on a UDP socket, with what it echoes.
func Hear(conn net.Conn) (Result, string) {
	buf := make([]byte, 8<<10)
	n, err := conn.Read(buf)
	_, echo, _ := bytes.Cut(buf[:n], []byte("\n"))
	return resultOf(At(conn.LocalAddr().String()).Port(), buf[:n], err), string(echo)
}

// Ping checks that a TCP connection still echoes.
func Ping(conn net.Conn) error {
	_ = conn.SetDeadline(time.Now().Add(Prompt))
	buf := []byte("ping")
	if _, err := conn.Write(buf); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, buf)
	return errors.Join(err, Equal("the echo", string(buf), "ping"))
}

func resultOf(port uint16, reply []byte, err error) Result {
	r := Result{Outcome: Broken, Port: port, Err: err}
	line, _, _ := strings.Cut(string(reply), "\n")
	timeout, _ := errors.AsType[net.Error](err)
	switch words := strings.Fields(line); {
	case errors.Is(err, syscall.ECONNREFUSED):
		r.Outcome = Refused
	case timeout != nil && timeout.Timeout():
		r.Outcome = Dropped
	case err == nil && len(words) == 3:
		r.Outcome, r.Server, r.Seen = map[string]Outcome{served: Answered, stray: Untouched}[words[0]], At(words[1]), At(words[2])
	}
	return r
}

// A Page is an answer over HTTP.
type Page struct {
	Code   int
	Header http.Header
	Body   string
}

// Get fetches a URL. An error comes back as a page with code 0.
func (c Client) Get(url string) Page {
	client := http.Client{Timeout: cmp.Or(c.Timeout, Prompt), Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
			return c.Waiting(cmp.Or(c.Timeout, Prompt)).Dial(TCP, At(address))
		},
	}}
	return Fetch(&client, url)
}

// Fetch is Get with any client.
func Fetch(client *http.Client, url string) Page {
	response, err := client.Get(url)
	if err != nil {
		return Page{Body: err.Error()}
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return Page{response.StatusCode, response.Header, string(body)}
}

// Is returns an error unless the page has a status code.
func (p Page) Is(code int) error {
	if p.Code != code {
		return fmt.Errorf("the status is %d, want %d: %s", p.Code, code, tail(p.Body))
	}
	return nil
}
