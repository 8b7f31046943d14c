package nftables

import (
	"bytes"
	"testing"

	"github.com/wakeproxy/wakeproxy/rules"
)

// With real packets, one start in some hundreds would show the wrong order.
func TestANewTableIsFilledAndThenTranslatesAndThenRefuses(t *testing.T) {
	services := []*rules.Service{withPool("10.96.0.10", 3)}
	s, err := new(Backend).survey(emptyTable(), services, contents{})
	if err != nil {
		t.Fatal(err)
	}
	var transactions [][]byte
	out := newSeries(func(batches ...*batch) error {
		if !batches[0].empty() {
			transactions = append(transactions, bytes.Clone(batches[0].Buffer))
		}
		return nil
	})
	if err := rewrite(out, []*survey{s}, services); err != nil {
		t.Fatal(err)
	}
	names := []string{"pools-10", "postrouting", "untranslated-prerouting"}
	if len(transactions) != len(names) {
		t.Fatalf("there are %d transactions", len(transactions))
	}
	for i, transaction := range transactions {
		for j, name := range names {
			if has := bytes.Contains(transaction, []byte(name)); has != (i == j) {
				t.Errorf("whether transaction %d has %s is %v", i, name, has)
			}
		}
	}
}
