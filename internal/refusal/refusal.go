// Package refusal keeps something slow that has just failed from being tried for every message.
package refusal

import (
	"sync/atomic"
	"time"
)

// A Memo remembers the last refusal, and never for good. It is safe for
// concurrent use, and the zero value is empty.
type Memo[K any] struct{ last atomic.Pointer[entry[K]] }

type entry[K any] struct {
	what  K
	why   error
	until time.Time
}

// Remember notes that something was refused.
func (m *Memo[K]) Remember(what K, why error, life time.Duration) {
	m.last.Store(&entry[K]{what, why, time.Now().Add(life)})
}

// Recall returns the reason of a refusal that has not expired, if same recognises what was refused.
func (m *Memo[K]) Recall(same func(K) bool) error {
	switch e := m.last.Load(); {
	case e == nil:
	case time.Now().After(e.until):
		m.last.CompareAndSwap(e, nil) // so that later messages do not read the clock
	case same(e.what):
		return e.why
	}
	return nil
}
