package process

import (
	"cmp"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// DaemonConfig finds the API server as a component does: by flags, or else from inside the cluster.
func DaemonConfig(kubeconfig, master string) (*rest.Config, error) {
	if kubeconfig == "" {
		switch c, err := rest.InClusterConfig(); {
		case err == nil:
			// The pod's own way to the API server is a Service, and none works before the agent does.
			c.Host = cmp.Or(master, c.Host)
			return identified(c), nil
		case master != "":
		case errors.Is(err, rest.ErrNotInCluster):
			return nil, errors.New("not inside a cluster; give --kubeconfig")
		default:
			return nil, fmt.Errorf("reading the pod's service account: %w", err)
		}
	}
	c, _, err := loadKubeconfig(&clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}, &clientcmd.ConfigOverrides{ClusterInfo: clientcmdapi.Cluster{Server: master}})
	return c, err
}

// UserConfig finds the API server and the namespace as kubectl does.
func UserConfig(kubeconfig string, overrides *clientcmd.ConfigOverrides) (c *rest.Config, namespace string, err error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	return loadKubeconfig(rules, overrides)
}

func loadKubeconfig(rules *clientcmd.ClientConfigLoadingRules, overrides *clientcmd.ConfigOverrides) (*rest.Config, string, error) {
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
	c, err := loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, "", errors.New("no cluster is configured; give --kubeconfig")
	}
	if err != nil {
		return nil, "", fmt.Errorf("reading the kubeconfig: %w", err)
	}
	namespace, _, err := loader.Namespace()
	return identified(c), namespace, err
}

func identified(c *rest.Config) *rest.Config {
	c.UserAgent = "wakeproxy/" + ThisBuild().Version
	c.ContentType = runtime.ContentTypeJSON // what is sent is small, and some servers and proxies take nothing else
	c.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	return c
}

// Unthrottled returns a copy of a configuration with a high rate limit, for requests that a held
// connection waits on.
func Unthrottled(c *rest.Config) *rest.Config {
	c = rest.CopyConfig(c)
	c.QPS = max(c.QPS, 500)
	c.Burst = max(c.Burst, 1000)
	return c
}
