package nftables

import (
	"bytes"
	"testing"

	"github.com/wakeproxy/wakeproxy/internal/kernel/netfilter"
	"github.com/wakeproxy/wakeproxy/rules"
)

func transactionsAfter(t *testing.T, found contents) (transactions [][]byte) {
	services := fragmentsOf(withPool("10.96.0.10", 3))
	s, err := new(Backend).survey(emptyTable(), services, found)
	if err != nil {
		t.Fatal(err)
	}
	out := newSeries(func(batches ...*batch) error {
		if !batches[0].empty() {
			transactions = append(transactions, bytes.Clone(batches[0].Buffer))
		}
		return nil
	})
	if err := rewrite(out, []*survey{s}, services, func() error { return nil }); err != nil {
		t.Fatal(err)
	}
	return transactions
}

func TestADormantTableIsWokenLast(t *testing.T) {
	wake := newBatch()
	wake.addTable(families[rules.IPv4])
	awake := transactionsAfter(t, contents{state: netfilter.TableState{Exists: true, Awake: true}})
	dormant := transactionsAfter(t, contents{state: netfilter.TableState{Exists: true}})
	if len(dormant) != len(awake)+1 || len(dormant[0]) != len(awake[0]) || !bytes.Equal(dormant[len(awake)], wake.Buffer) {
		t.Errorf("there are %d transactions against %d, and the last is %q", len(dormant), len(awake), dormant[len(dormant)-1])
	}
}

// With real packets, one start in some hundreds would show the wrong order.
func TestANewTableIsFilledAndThenTranslatesAndThenRefuses(t *testing.T) {
	transactions := transactionsAfter(t, contents{})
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
