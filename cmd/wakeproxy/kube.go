package main

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// daemonConfig finds the API server as a component does: by flags, or else from inside the cluster.
func daemonConfig(kubeconfig, master string) (*rest.Config, error) {
	if kubeconfig == "" {
		c, err := rest.InClusterConfig()
		if err == nil {
			// The pod's own way to the API server is a Service, and none works before the agent does.
			if master != "" {
				c.Host = master
			}
			return identified(c), nil
		} else if master == "" && errors.Is(err, rest.ErrNotInCluster) {
			return nil, errors.New("not inside a cluster; give --kubeconfig")
		} else if master == "" {
			return nil, fmt.Errorf("reading the pod's service account: %w", err)
		}
	}
	c, _, err := loadKubeconfig(&clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}, &clientcmd.ConfigOverrides{ClusterInfo: clientcmdapi.Cluster{Server: master}})
	return c, err
}

// userConfig finds the API server and the namespace as kubectl does.
func userConfig(kubeconfig, master, context string) (c *rest.Config, namespace string, err error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	return loadKubeconfig(rules, &clientcmd.ConfigOverrides{CurrentContext: context, ClusterInfo: clientcmdapi.Cluster{Server: master}})
}

func loadKubeconfig(rules *clientcmd.ClientConfigLoadingRules, overrides *clientcmd.ConfigOverrides) (*rest.Config, string, error) {
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
	c, err := loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, "", errors.New("no cluster is configured; give --kubeconfig")
	} else if err != nil {
		return nil, "", fmt.Errorf("reading the kubeconfig: %w", err)
	}
	namespace, _, err := loader.Namespace()
	return identified(c), namespace, err
}

func identified(c *rest.Config) *rest.Config {
	c.UserAgent = "wakeproxy/" + thisBuild().Version
	c.ContentType, c.AcceptContentTypes = runtime.ContentTypeProtobuf, runtime.ContentTypeProtobuf+","+runtime.ContentTypeJSON
	return c
}

// hurried returns a copy of a configuration for requests that a held connection waits on.
func hurried(c *rest.Config) *rest.Config {
	c = rest.CopyConfig(c)
	c.QPS, c.Burst = max(c.QPS, 500), max(c.Burst, 1000)
	return c
}
