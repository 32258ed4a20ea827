//go:build !invariants

package engine

// Tests turn these on with the build tag "invariants".

func assert(bool, string) {}

func (*Conn) assertInvariants() {}
