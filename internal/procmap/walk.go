package procmap

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// These look at several mappings, with one pass over the text where there is no
// PROCMAP_QUERY. Their entries need not have a PageSize, and the functions that
// they call must not call this package.

// Walk calls visit for the first mapping that ends past addr, and goes on in the
// same way from the address that it returns, until that is 0 or no mapping is left.
func Walk(addr uintptr, visit func(Entry) (next uintptr)) error {
	m, err := self()
	if err == nil {
		err = m.walk(addr, visit)
	}
	if errors.Is(err, ErrUnmapped) {
		return nil
	}
	return err
}

func (m *mapsFile) walk(addr uintptr, visit func(Entry) uintptr) error {
	for m.hasIoctl {
		e, err := m.queryIoctl(addr, coveringOrNext)
		if errors.Is(err, unix.ENAMETOOLONG) {
			break
		}
		if err != nil {
			return err
		}
		if addr = visit(e); addr == 0 {
			return nil
		}
	}
	return m.eachLine(func(a Area, name []byte) bool {
		if addr >= a.End {
			return true
		}
		addr = visit(entryOf(a, name))
		return addr != 0
	})
}

func entryOf(a Area, name []byte) Entry {
	e := Entry{Area: a}
	e.SetName(unescape(name))
	return e
}

// Adjoining widens the mapping [start, end) by up to n mappings on each side, as
// long as they leave no gap and joins accepts them. It stops short at an error.
func Adjoining(start, end uintptr, n int, joins func(Entry) bool) (from, to uintptr) {
	m, err := self()
	if err != nil {
		return start, end
	}
	return m.adjoining(start, end, n, joins)
}

func (m *mapsFile) adjoining(start, end uintptr, n int, joins func(Entry) bool) (from, to uintptr) {
	query := m.query
	if !m.hasIoctl {
		query = m.readAround(start, end, n)
	}
	for range n {
		e, err := query(start - 1)
		if err != nil || !joins(e) {
			break
		}
		start = e.Start
	}
	for range n {
		e, err := query(end)
		if err != nil || !joins(e) {
			break
		}
		end = e.End
	}
	return start, end
}

// readAround reads the n mappings on each side of [start, end), and returns a
// query that knows only those.
func (m *mapsFile) readAround(start, end uintptr, n int) func(addr uintptr) (Entry, error) {
	var below, above []Entry
	_ = m.eachLine(func(a Area, name []byte) bool { // the end of the text is no failure here
		if a.Start < start {
			below = append(below[max(len(below)+1-n, 0):], entryOf(a, name))
		}
		if a.End > end {
			above = append(above, entryOf(a, name))
		}
		return len(above) < n
	})
	near := slices.Concat(below, above)
	return func(addr uintptr) (Entry, error) {
		if i := slices.IndexFunc(near, func(e Entry) bool { return e.Start <= addr && addr < e.End }); i >= 0 {
			return near[i], nil
		}
		return Entry{}, ErrUnmapped
	}
}
