package lab

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// apiAddress is where every control plane listens, each on a port of its own.
const apiAddress = "192.0.2.1"

// The tokens. ProxyToken is system:kube-proxy's, which has the stock role system:node-proxier.
const AdminToken, ProxyToken = "admin", "kube-proxy"

var (
	ports, cables atomic.Int32
	ownAPIAddress sync.Once
	wired         sync.Map
)

// freePort returns a port of this process's namespace that nothing else in the lab uses.
func freePort() int { return 20000 + int(ports.Add(1)) }

// A Cluster is a real etcd and kube-apiserver, with the two Nodes. It is a Store.
type Cluster struct {
	kubernetes.Interface
	Config *rest.Config
	// Token is the one that agents get.
	Token string
	// Admin is the path of a kubeconfig.
	Admin string

	// Controller is the binary that StartController runs. By default it has the race detector.
	Controller string

	// host is where kubectl runs.
	host      *Host
	dir       string
	args      []string
	apiServer *Process
}

// NewCluster starts a control plane.
func NewCluster(t T) *Cluster { return NewSeededCluster(t, func(string) {}) }

// NewSeededCluster gives seed the URL of etcd before the API server starts.
func NewSeededCluster(t T, seed func(etcd string)) *Cluster {
	t.Helper()
	Need(t, "etcd", "kube-apiserver", "kubectl")
	ownAPIAddress.Do(func() { Self().addAddress(t, "lo", apiAddress+"/32") })
	c := &Cluster{Token: ProxyToken, host: Self(), dir: t.TempDir()}
	etcd, peer, port := fmt.Sprint("http://127.0.0.1:", freePort()), fmt.Sprint("http://127.0.0.1:", freePort()), freePort()
	Self().Start(t, Command{Args: []string{
		"etcd", "--data-dir", filepath.Join(c.dir, "etcd"), "--listen-client-urls", etcd, "--advertise-client-urls", etcd, "--listen-peer-urls", peer,
		"--unsafe-no-fsync", "--logger=zap", "--log-level=error", "--quota-backend-bytes=8000000000",
	}})
	seed(etcd)
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	Must(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	Must(t, err)
	keyFile := c.write(t, "accounts.key", string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})))
	c.args = []string{
		"kube-apiserver", "--etcd-servers", etcd, "--cert-dir", c.dir, fmt.Sprint("--secure-port=", port), "--bind-address", apiAddress, "--advertise-address", apiAddress,
		"--service-cluster-ip-range", strings.Join(Both(ServiceCIDR), ","), "--service-node-port-range=20000-32767", "--authorization-mode=RBAC", "--allow-privileged",
		"--token-auth-file", c.write(t, "tokens", AdminToken+",admin,1,system:masters\n"+ProxyToken+",system:kube-proxy,2\n"),
		"--service-account-key-file", keyFile, "--service-account-signing-key-file", keyFile, "--service-account-issuer=lab",
		"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition", "--endpoint-reconciler-type=none", "--enable-priority-and-fairness=false",
		"--feature-gates=HPAScaleToZero=true",
	}
	c.Config = &rest.Config{
		Host: fmt.Sprintf("https://%s:%d", apiAddress, port), BearerToken: AdminToken, QPS: -1,
		TLSClientConfig: rest.TLSClientConfig{Insecure: true}, WarningHandler: rest.NoWarnings{},
	}
	c.Interface, c.Admin = kubernetes.NewForConfigOrDie(c.Config), c.Kubeconfig(t, c.Config.Host, AdminToken)
	c.StartAPIServer(t)
	c.putNodes(t)
	return c
}

func (c *Cluster) putNodes(t T) {
	for number := 1; number <= 2; number++ {
		c.PutNode(t, NodeObject(number))
	}
}

// Attach returns the Cluster of an API server that something else has started on a host.
func Attach(t T, host *Host, kubeconfig string) *Cluster {
	t.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	Must(t, err)
	config.QPS = -1
	config.WarningHandler = rest.NoWarnings{}
	config.Dial = func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		host.Do(func() { conn, err = new(net.Dialer).DialContext(ctx, network, address) })
		return conn, err
	}
	return &Cluster{Interface: kubernetes.NewForConfigOrDie(config), Config: config, Admin: kubeconfig, host: host, dir: t.TempDir()}
}

func (c *Cluster) write(t T, name, text string) string {
	path := filepath.Join(c.dir, name)
	Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// StartAPIServer starts the API server, and waits for it.
func (c *Cluster) StartAPIServer(t T) {
	t.Helper()
	p := Self().start(t, Command{Args: c.args})
	t.Cleanup(p.Kill)
	c.apiServer = p
	Within(t, 2*Patience, func() error {
		if !p.Running() {
			t.Fatalf("the API server ended:\n%s", tail(p.Log()))
		}
		if err := c.Discovery().RESTClient().Get().AbsPath("/readyz").Do(context.Background()).Error(); err != nil {
			return err
		}
		_, err := c.CoreV1().Services("default").Get(context.Background(), "kubernetes", metav1.GetOptions{})
		return err
	})
}

// KillAPIServer ends the API server, and leaves etcd.
func (c *Cluster) KillAPIServer() { c.apiServer.Kill() }

// CA returns the certificates that the API server's is checked against.
func (c *Cluster) CA(t T) string { return Self().Read(t, filepath.Join(c.dir, "apiserver.crt")) }

// Kubeconfig writes a kubeconfig, and returns its path.
func (c *Cluster) Kubeconfig(t T, server, token string) string {
	return c.write(t, fmt.Sprint("kubeconfig", freePort()), fmt.Sprintf(`{apiVersion: v1, kind: Config, current-context: lab,
clusters: [{name: lab, cluster: {server: %q, insecure-skip-tls-verify: true}}],
users: [{name: lab, user: {token: %q}}], contexts: [{name: lab, context: {cluster: lab, user: lab}}]}`, server, token))
}

// Wire gives a host a link of its own to the control planes.
func Wire(t T, h *Host) {
	if _, done := wired.LoadOrStore(h, true); done {
		return
	}
	n := cables.Add(1)
	ours, theirs := end{Self(), fmt.Sprint("api", n)}, end{h, "api"}
	cable(t, ours, theirs)
	ip := net.IPv4(169, 254, byte(n>>8), byte(n))
	Must(t, h.nl.AddrAdd(h.link(t, "api"), &netlink.Addr{IPNet: &net.IPNet{IP: ip, Mask: net.CIDRMask(32, 32)}, Scope: int(netlink.SCOPE_LINK)}))
	ours.route(t, theirs, ip.String()+"/32")
	theirs.route(t, ours, apiAddress+"/32")
	Must(t, h.nl.RouteReplace(&netlink.Route{Dst: bothNets(apiAddress + "/32")[0], LinkIndex: h.link(t, "api").Attrs().Index, Src: ip}))
}

// Flags implements Store.
func (c *Cluster) Flags(t T, node *Host) []string {
	Wire(t, node)
	return []string{"--kubeconfig=" + c.Kubeconfig(t, c.Config.Host, c.Token)}
}

// Kubectl runs kubectl as the administrator.
func (c *Cluster) Kubectl(t T, stdin string, args ...string) string {
	t.Helper()
	return c.host.Feed(t, stdin, append([]string{"kubectl", "--kubeconfig", c.Admin, "--cache-dir", c.dir}, args...)...)
}

// Deploy applies deploy/, and from then on gives agents the token of its service account.
func (c *Cluster) Deploy(t T) {
	c.Kubectl(t, "", "apply", "-k", filepath.Join(Root(), "deploy"))
	c.Kubectl(t, "", "wait", "--for=condition=Established", "crd/sleepgroups.wakeproxy.io")
	c.Token = c.AccountToken(t, "wakeproxy")
}

// AccountToken returns a token of a service account in kube-system.
func (c *Cluster) AccountToken(t T, account string) string {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(86400))}}
	request, err := c.CoreV1().ServiceAccounts(metav1.NamespaceSystem).CreateToken(context.Background(), account, request, metav1.CreateOptions{})
	Must(t, err)
	return request.Status.Token
}

// Intercept returns the URL of a proxy in front of the API server. handle is given each request,
// and a function that passes it on.
func (c *Cluster) Intercept(t T, handle func(w http.ResponseWriter, r *http.Request, pass func())) string {
	target, err := url.Parse(c.Config.Host)
	Must(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.FlushInterval, proxy.ErrorLog = -1, log.New(io.Discard, "", 0)
	proxy.Transport, err = rest.TransportFor(rest.AnonymousClientConfig(c.Config))
	Must(t, err)
	server := &http.Server{ReadHeaderTimeout: time.Minute, ErrorLog: proxy.ErrorLog, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// All of the request is here first, so that handle may freeze its sender.
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		handle(w, r, func() { proxy.ServeHTTP(w, r) })
	})}
	l := Self().Listen(t, fmt.Sprint(apiAddress, ":", freePort()))
	t.Cleanup(func() { _ = server.Close() })
	go func() {
		_ = server.ServeTLS(l, filepath.Join(c.dir, "apiserver.crt"), filepath.Join(c.dir, "apiserver.key"))
	}()
	return "https://" + l.Addr().String()
}

// APIServer returns the API server's process.
func (c *Cluster) APIServer() *Process { return c.apiServer }
