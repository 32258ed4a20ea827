// Package list has a queue whose nodes lie in its elements, so that queueing
// allocates nothing and removal takes constant time.
package list

// A Node is a field of an element, once for each list that it can be in at the same time.
type Node[T any] struct {
	// Owner is the element. Whoever makes that sets it.
	Owner      *T
	prev, next *Node[T]
	in         *List[T]
}

// A List is a queue. The zero value is empty.
type List[T any] struct{ head, tail *Node[T] }

// Empty reports whether l has no element.
func (l *List[T]) Empty() bool { return l.head == nil }

// Has reports whether n is in l.
func (l *List[T]) Has(n *Node[T]) bool { return n.in == l }

// First returns the oldest element, or nil.
func (l *List[T]) First() *T {
	if l.head == nil {
		return nil
	}
	return l.head.Owner
}

// Push appends n, which is in no list.
func (l *List[T]) Push(n *Node[T]) {
	n.in, n.prev = l, l.tail
	if l.tail == nil {
		l.head = n
	} else {
		l.tail.next = n
	}
	l.tail = n
}

// MoveToFront makes n, which is in l, its oldest element.
func (l *List[T]) MoveToFront(n *Node[T]) {
	if l.head != n {
		n.Unlink()
		n.in, n.next, l.head.prev = l, l.head, n
		l.head = n
	}
}

// All yields each element, which the loop may unlink.
func (l *List[T]) All(yield func(*T) bool) {
	for n := l.head; n != nil; {
		next := n.next
		if !yield(n.Owner) {
			return
		}
		n = next
	}
}

// Unlink takes n out of the list that it is in, if any.
func (n *Node[T]) Unlink() {
	l := n.in
	if l == nil {
		return
	}
	if n.prev == nil {
		l.head = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		l.tail = n.prev
	} else {
		n.next.prev = n.prev
	}
	n.prev, n.next, n.in = nil, nil, nil
}
