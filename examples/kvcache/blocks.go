package main

import (
	"encoding/binary"
	"math/rand/v2"
)

// compute stands for a model's work.
func compute(k key, block []byte) {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], uint64(k))
	_, _ = rand.NewChaCha8(seed).Read(block)
}

type slot struct {
	bytes []byte
	key   key
	pins  int // leases
}

// blocks is a cache that reuses its slots in turn, unless they are pinned.
type blocks struct {
	slots []slot
	byKey map[key]*slot
	hand  int
}

func newBlocks(memory []byte) *blocks {
	b := &blocks{slots: make([]slot, len(memory)/blockSize), byKey: map[key]*slot{}}
	for i := range b.slots {
		b.slots[i].bytes = memory[i*blockSize:][:blockSize]
	}
	return b
}

// pin returns the slots of all keys, or nil if there is no room for them now.
func (b *blocks) pin(keys []key) (pinned []*slot) {
	for _, k := range keys {
		s := b.byKey[k]
		if s == nil {
			if s = b.evict(); s == nil {
				unpin(pinned)
				return nil
			}
			s.key, b.byKey[k] = k, s
			compute(k, s.bytes)
		}
		s.pins++
		pinned = append(pinned, s)
	}
	return pinned
}

func unpin(slots []*slot) {
	for _, s := range slots {
		s.pins--
	}
}

func (b *blocks) evict() *slot {
	for range b.slots {
		b.hand = (b.hand + 1) % len(b.slots)
		if s := &b.slots[b.hand]; s.pins == 0 {
			if b.byKey[s.key] == s {
				delete(b.byKey, s.key)
			}
			return s
		}
	}
	return nil
}
