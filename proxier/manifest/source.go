// Package manifest feeds the sync loop from a directory of manifests, in place of an API server.
package manifest

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/fsnotify/fsnotify"
	"k8s.io/klog/v2"

	"github.com/wakeproxy/wakeproxy/internal/files/objectfile"
	"github.com/wakeproxy/wakeproxy/proxier/plan"
)

const (
	// settle is how long a directory must be quiet before it is read, so that a file which is
	// being written, or replaced by an editor, is not taken for empty or gone.
	settle = 50 * time.Millisecond
	// poll catches what notifications miss: a directory that is replaced, or a link's target.
	poll = 2 * time.Second
)

// A Source follows the manifests in a directory.
type Source struct {
	dir, nodeName string
	files         map[string]known
	objects       plan.Update
	notices       []string
}

// known is a file's last good objects, and the version of the file that was last tried.
type known struct {
	*objectfile.File
	version version
}

type version struct {
	inode   uint64
	size    int64
	changed syscall.Timespec
}

// Open reads a directory. A broken file is an error here, where it has no last good objects.
func Open(dir, nodeName string) (*Source, error) {
	s := &Source{dir: dir, nodeName: nodeName}
	_, err := s.scan()
	return s, err
}

// Run sends the objects, and then each change, until ctx ends.
func (s *Source) Run(ctx context.Context, send func(plan.Update)) error {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return fmt.Errorf("watching %s: %w", s.dir, err)
	}
	defer watcher.Close()
	send(s.objects)
	timer := time.NewTimer(0)
	var lastErr string
	for {
		select {
		case <-ctx.Done():
			return nil
		case event := <-watcher.Events:
			// Two writes within one tick of the file system's clock leave the same version.
			if k, ok := s.files[event.Name]; ok {
				s.files[event.Name] = known{File: k.File}
			}
			timer.Reset(settle)
		case <-watcher.Errors:
			timer.Reset(settle)
		case <-timer.C:
			timer.Reset(poll)
			_ = watcher.Add(s.dir) // if it fails, so does the scan
			changes, err := s.scan()
			if err != nil && err.Error() != lastErr {
				klog.ErrorS(err, "Keeping the last good objects")
			}
			lastErr = fmt.Sprint(err)
			if changes != nil {
				send(*changes)
			}
		}
	}
}

// scan reads the files that changed, and returns the objects that did, or nil if no file has.
func (s *Source) scan() (*plan.Update, error) {
	paths, failed := objectfile.ManifestsIn(s.dir)
	if failed != nil {
		return nil, failed
	}
	files := map[string]known{}
	changed := s.files == nil
	var good []*objectfile.File
	for _, path := range paths {
		k := s.files[path]
		if v := versionOf(path); v != k.version || v == (version{}) {
			k.version = v
			if f, err := objectfile.ParseFile(path); err == nil {
				k.File = f
				changed = true
			} else if !errors.Is(err, fs.ErrNotExist) || s.files == nil {
				failed = errors.Join(failed, err)
			}
		}
		files[path] = k
		if k.File != nil {
			good = append(good, k.File)
		}
		delete(s.files, path)
	}
	changed = changed || len(s.files) > 0
	s.files = files
	if !changed {
		return nil, failed
	}

	objects, notices := objectfile.Merge(good, s.nodeName, false)
	for _, f := range good {
		notices = append(notices, f.Warnings...)
	}
	for _, n := range notices {
		if !slices.Contains(s.notices, n) {
			klog.InfoS("Warning about a manifest", "warning", n)
		}
	}
	changes := objectfile.Difference(s.objects, objects)
	s.objects = objects
	s.notices = notices
	return &changes, failed
}

func versionOf(path string) version {
	info, err := os.Stat(path)
	if err != nil {
		return version{}
	}
	stat := info.Sys().(*syscall.Stat_t)
	return version{stat.Ino, stat.Size, stat.Ctim}
}
