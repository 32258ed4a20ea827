package interval

import (
	"flag"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func init() {
	_ = flag.Set("rapid.seed", "1") // the command line can still choose another
}

// verify checks the subtree's balance and augmentation, and returns its height.
func verify(t *rapid.T, n *Node[int]) (height int8, maxEnd uintptr) {
	if n == nil {
		return 0, 0
	}
	left, leftEnd := verify(t, n.left)
	right, rightEnd := verify(t, n.right)
	if left > right+1 || right > left+1 || n.height != 1+max(left, right) || n.maxEnd != max(n.End, leftEnd, rightEnd) {
		t.Fatalf("%+v has subtrees of heights %d and %d", n, left, right)
	}
	return n.height, n.maxEnd
}

func TestTreeAgainstList(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var tree Tree[int]
		var list []*Node[int]
		var made int
		draw := func(t *rapid.T) (start, end uintptr) {
			start = rapid.UintptrRange(0, 40).Draw(t, "start")
			return start, start + rapid.UintptrRange(1, 20).Draw(t, "len")
		}
		compare := func(t *rapid.T, got []int, want func(*Node[int]) bool) {
			slices.Sort(got)
			var values []int
			for _, n := range list {
				if want(n) {
					values = append(values, n.Value)
				}
			}
			if !slices.Equal(got, values) {
				t.Fatalf("got %v, want %v", got, values)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"insert": func(t *rapid.T) {
				for range 3 {
					made++
					n := &Node[int]{Value: made}
					n.Start, n.End = draw(t)
					tree.Insert(n)
					list = append(list, n)
				}
			},
			"delete": func(t *rapid.T) {
				if len(list) == 0 {
					t.Skip()
				}
				i := rapid.IntRange(0, len(list)-1).Draw(t, "node")
				tree.Delete(list[i])
				list = slices.Delete(list, i, i+1)
			},
			"": func(t *rapid.T) {
				if verify(t, tree.root); tree.Len() != len(list) {
					t.Fatalf("Len is %d, want %d", tree.Len(), len(list))
				}
				start, end := draw(t)
				compare(t, slices.Collect(tree.Overlapping(start, end)), func(n *Node[int]) bool { return n.Start < end && start < n.End })
				compare(t, slices.Collect(tree.Containing(start, end)), func(n *Node[int]) bool { return n.Start <= start && end <= n.End })
			},
		})
	})
}
