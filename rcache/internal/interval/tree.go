// Package interval is a balanced tree of address ranges that may overlap.
package interval

import (
	"iter"
	"unsafe"
)

// A Node is the range [Start, End) and its value. The caller owns the memory,
// usually as a field of the value, so the tree allocates nothing. A node is in
// at most one tree, and its range does not change while it is there.
type Node[V any] struct {
	Start, End uintptr
	Value      V

	left, right *Node[V]
	maxEnd      uintptr // the largest End in this subtree
	height      int8

	Tag uint32 // the caller's to use, since it takes no room
}

// A Tree is an AVL tree ordered by Start. The zero value is empty. It is not
// safe for concurrent use.
type Tree[V any] struct {
	root *Node[V]
	len  int
}

// Len returns the number of nodes.
func (t *Tree[V]) Len() int { return t.len }

// Insert adds n.
func (t *Tree[V]) Insert(n *Node[V]) {
	t.root = t.root.insert(n)
	t.len++
}

// Delete removes n, which must be in the tree.
func (t *Tree[V]) Delete(n *Node[V]) {
	t.root = t.root.delete(n)
	n.left, n.right = nil, nil
	t.len--
}

// Overlapping yields, by ascending Start, the values that share an address with
// [start, end). The tree must not change meanwhile.
func (t *Tree[V]) Overlapping(start, end uintptr) iter.Seq[V] {
	return func(yield func(V) bool) {
		if start < end {
			t.root.walk(end-1, start+1, yield)
		}
	}
}

// Containing is like [Tree.Overlapping] for the values that contain all of [start, end).
func (t *Tree[V]) Containing(start, end uintptr) iter.Seq[V] {
	return func(yield func(V) bool) { t.root.walk(start, end, yield) }
}

// walk yields the nodes with Start <= lastStart and End >= firstEnd, and
// reports whether to go on.
func (n *Node[V]) walk(lastStart, firstEnd uintptr, yield func(V) bool) bool {
	for ; n != nil && n.maxEnd >= firstEnd; n = n.right {
		if !n.left.walk(lastStart, firstEnd, yield) || n.Start > lastStart {
			return false
		}
		if n.End >= firstEnd && !yield(n.Value) {
			return false
		}
	}
	return true
}

// before breaks ties by where the nodes lie in the heap, so that Delete finds
// its node in logarithmic time among any number of equal ranges.
func (n *Node[V]) before(o *Node[V]) bool {
	if n.Start != o.Start {
		return n.Start < o.Start
	}
	return uintptr(unsafe.Pointer(n)) < uintptr(unsafe.Pointer(o))
}

func (n *Node[V]) insert(x *Node[V]) *Node[V] {
	switch {
	case n == nil:
		return x.update()
	case x.before(n):
		n.left = n.left.insert(x)
	default:
		n.right = n.right.insert(x)
	}
	return n.balance()
}

func (n *Node[V]) delete(x *Node[V]) *Node[V] {
	switch {
	case n == x && n.right == nil:
		return n.left
	case n == x:
		next := n.right
		for next.left != nil {
			next = next.left
		}
		next.right = n.right.delete(next)
		next.left = n.left
		return next.balance()
	case x.before(n):
		n.left = n.left.delete(x)
	default:
		n.right = n.right.delete(x)
	}
	return n.balance()
}

func (n *Node[V]) balance() *Node[V] {
	switch lean := n.lean(); {
	case lean > 1:
		if n.right.lean() < 0 {
			n.right = n.right.rotateRight()
		}
		return n.rotateLeft()
	case lean < -1:
		if n.left.lean() > 0 {
			n.left = n.left.rotateLeft()
		}
		return n.rotateRight()
	}
	return n.update()
}

func (n *Node[V]) rotateLeft() *Node[V] {
	top := n.right
	n.right = top.left
	top.left = n.update()
	return top.update()
}

func (n *Node[V]) rotateRight() *Node[V] {
	top := n.left
	n.left = top.right
	top.right = n.update()
	return top.update()
}

// lean is how much taller the right subtree is than the left.
func (n *Node[V]) lean() int8 { return n.right.levels() - n.left.levels() }

func (n *Node[V]) levels() int8 {
	if n == nil {
		return 0
	}
	return n.height
}

func (n *Node[V]) update() *Node[V] {
	n.height = 1 + max(n.left.levels(), n.right.levels())
	n.maxEnd = n.End
	if n.left != nil {
		n.maxEnd = max(n.maxEnd, n.left.maxEnd)
	}
	if n.right != nil {
		n.maxEnd = max(n.maxEnd, n.right.maxEnd)
	}
	return n
}
