package nftables

import "sync"

const (
	// transactionSize is the bytes after which a series begins another transaction. Every writer of nftables on
	// the host waits while one is being committed.
	transactionSize = 128 << 10
	// sizePerChain takes its place in a table with very many. Each commit walks them all, which would be most of the time.
	sizePerChain = 24
)

// A series writes any amount as short transactions, and encodes each while the kernel commits the one before.
type series struct {
	*batch
	commit func(...*batch) error
	// unbroken keeps everything in one transaction.
	unbroken bool
	// chains is how many the tables will have.
	chains int
	// searches is the time that the kernel will spend on finding sets, as the bytes that would take as long.
	searches int

	spare      *batch
	committing sync.WaitGroup
	failure    error
}

func newSeries(commit func(...*batch) error) *series {
	return &series{batch: newBatch(), spare: newBatch(), commit: commit}
}

// search allows for a set being made or named. The kernel goes through all of the table's to find one.
func (s *series) search(times, sets int) { s.searches += times * sets / 4 }

// mayCut marks a place at which a transaction can end.
func (s *series) mayCut() {
	if len(s.Buffer)+s.searches >= max(transactionSize, sizePerChain*s.chains) {
		s.cut()
	}
}

// cut ends the transaction.
func (s *series) cut() {
	if !s.unbroken {
		s.send()
	}
}

func (s *series) send() {
	s.committing.Wait()
	full := s.batch
	s.batch = s.spare
	s.spare = full
	s.reset()
	s.searches = 0
	if s.failure == nil {
		s.committing.Go(func() { s.failure = s.commit(full) })
	}
}

// flush commits all that has been encoded, and returns the first failure. Nothing after that one was written.
func (s *series) flush() error {
	s.send()
	s.committing.Wait()
	return s.failure
}
