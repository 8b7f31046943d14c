package nftables

import (
	"fmt"

	"github.com/wakeproxy/wakeproxy/internal/kernel/naming"
	"github.com/wakeproxy/wakeproxy/rules"
	"github.com/wakeproxy/wakeproxy/rules/internal/step"
)

// This file lays out the tables of slots that a Service's hashed pools share.

// tableShards is how many maps those are spread over. Reading one back takes quadratic time.
const tableShards = 256

// hashOf returns the slot, of so many, that a packet's client gets.
func (f *family) hashOf(balance rules.Balance, size int) field {
	if balance == rules.FlowHash {
		return tuple{f.saddr(), sport}.hashed(size)
	}
	return tuple{f.saddr()}.hashed(size)
}

// tableMap makes the map that has a table's slots, and returns the tag that they have there.
func (l *layout) tableMap(to sink, service rules.Name, t *step.Table) (*set, tag) {
	number := tag(naming.Number(service.String(), t.ID))
	shard := int(number % tableShards)
	if l.tables[shard] == nil {
		l.tables[shard] = &set{name: fmt.Sprint("hashed-", shard), kind: tableMap, key: tuple{random(1), random(1), random(2)}, value: tuple{l.daddr()}}
	}
	to.set(l.tables[shard])
	return l.tables[shard], number
}

// fillTable writes one page, without the slots that are the same in twin.
func (l *layout) fillTable(to sink, u, twin step.Fragment) {
	slots, number := l.tableMap(to, u.Service.Name, u.Table)
	fillPage(to, element{set: slots, tag: number, label: naming.Label(u.Service.Name, "")}, u.Page, u.Slots(), twin.Slots())
}

// toTable picks an IP from a table, and gives it the target port of the frontend's pool.
func (l frontendLayout) toTable(t *step.Table, targetPort uint16) verdict {
	slots, number := l.tableMap(l.to, l.Service.Name, t)
	key := append(number.fields(), l.hashOf(t.Pool.Balance, t.Pool.Size()))
	return jump(l.ownChain(t.Pool.Balance.String(), []piece{l.dnatByMapToPort(l.Port.Protocol, key, slots, targetPort)}))
}
