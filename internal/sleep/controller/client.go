package controller

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/rest"

	"github.com/wakeproxy/wakeproxy/internal/process/pause"
	"github.com/wakeproxy/wakeproxy/internal/sleep/election"
	"github.com/wakeproxy/wakeproxy/internal/sleep/lifecycle"
)

const pollPeriod = 200 * time.Millisecond

// A Client carries out a person's commands. It lists what the Controller would have in its caches.
type Client struct {
	*executor
	settings Settings
}

// NewClient returns a Client.
func NewClient(config *rest.Config, settings Settings) (*Client, error) {
	e, err := newExecutor(config)
	return &Client{e, settings}, err
}

// Leader returns the name of the controller that is at work, or "". Unless the Client was told which
// nodes have no agent, it takes that from the controller.
func (c *Client) Leader(ctx context.Context) (string, error) {
	leader, err := election.FindLeader(ctx, c.api.CoordinationV1())
	if leader == nil {
		return "", err
	}
	if text := leader.Annotations[withoutAgentAnnotation]; text != "" && c.settings.NodesWithoutAgent == nil {
		c.settings.NodesWithoutAgent, err = labels.Parse(text)
	}
	return leader.Name, err
}

// A round is one decision of a command, and the results of its actions.
type round struct {
	lifecycle.Decision
	results []lifecycle.Result
}

// finished reports whether the command has nothing to do now, and nothing to wait for.
func finished(r round) bool { return len(r.Actions) == 0 && r.Again.IsZero() }

// An order is a command for some Services of a namespace.
type order struct {
	command lifecycle.Command
	names   []string
	until   time.Time
}

// run gives an order round after round until done, which may change it. It returns each error of the
// decisions once.
func (c *Client) run(ctx context.Context, namespace string, o *order, done func(round) bool) error {
	var failures []error
	for last := (round{}); ; {
		objects, err := c.list(ctx, namespace)
		if err != nil {
			return errors.Join(append(failures, unlessEnded(ctx, err))...)
		}
		last.Decision = lifecycle.Decide(lifecycle.Input{
			Objects: *objects[namespace], Limits: c.settings.Limits, Now: time.Now(),
			Memory: last.Memory, Results: last.results, Command: o.command, Names: o.names, Until: o.until,
		})
		failures = appendNew(failures, last.Errors)
		last.results = c.doAll(ctx, namespace, last.Actions)
		if done(last) {
			return errors.Join(failures...)
		}
		if len(last.Actions) == 0 {
			pause.For(ctx, pollPeriod)
		}
	}
}

func (c *Client) doAll(ctx context.Context, namespace string, actions []lifecycle.Action) []lifecycle.Result {
	results := make([]lifecycle.Result, len(actions))
	var wg sync.WaitGroup
	for i, a := range actions {
		wg.Go(func() { results[i] = c.do(ctx, namespace, a) })
	}
	wg.Wait()
	return results
}

// errGaveUp stands for whatever a request says when a command is interrupted or runs out of time.
var errGaveUp = errors.New("stopped waiting")

func unlessEnded(ctx context.Context, err error) error {
	// The rate limiter refuses a request that could not begin before the deadline.
	if deadline, set := ctx.Deadline(); ctx.Err() != nil || set && time.Until(deadline) < pollPeriod {
		return errGaveUp
	}
	return err
}

func appendNew(known, more []error) []error {
	for _, err := range more {
		if !slices.ContainsFunc(known, func(k error) bool { return k.Error() == err.Error() }) {
			known = append(known, err)
		}
	}
	return known
}
