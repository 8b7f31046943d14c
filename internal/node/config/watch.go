package config

import (
	"context"
	"fmt"

	"github.com/fsnotify/fsnotify"
	"k8s.io/klog/v2"
)

// Watch returns an error when the configuration file is written in place, so that the agent is
// restarted with it. Otherwise it returns when ctx ends.
//
// kubelet updates a ConfigMap by swapping a link, on every node within a minute. As with
// kube-proxy, that restarts nothing, so a bad configuration cannot take all nodes down at once.
func Watch(ctx context.Context, path string) error {
	watcher, err := fsnotify.NewWatcher()
	if err == nil {
		defer watcher.Close()
		err = watcher.Add(path)
	}
	if err != nil {
		klog.ErrorS(err, "Changes to the configuration file will go unnoticed", "file", path)
		return nil
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-watcher.Errors:
		case event := <-watcher.Events:
			if event.Has(fsnotify.Write) || event.Has(fsnotify.Rename) {
				return fmt.Errorf("%s has changed; exiting, to be started again with it", path)
			}
			if event.Has(fsnotify.Remove) {
				klog.InfoS("The configuration file was replaced; restart the agent to use the new one", "file", path)
				_ = watcher.Add(path) // if it is gone, there is nothing more to say
			}
		}
	}
}
