package engine_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"testing"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// The tickets of the windows that withWindows opens, in each direction.
const (
	readable link.Ticket = link.MaxOffers + iota
	writable
	unused
)

// announcement is that of a window of the peer's, which only frames reach.
func announcement(t link.Ticket, id uint64, rights access.Flags, listed byte) link.Frame {
	fixed := binary.LittleEndian.AppendUint16(tt.Words(large), uint16(transport.PathPipelined))
	return tt.Frame(tt.FrameExpose, t, id, append(fixed, byte(rights), 0, listed)...)
}

// withWindows gives the engine a window for reading and one for writing, between margins
// in the memory that it returns, and has it ask for all of the peer's window 7.
func withWindows(t *testing.T) (r rig, memory []byte) {
	r, memory = newRig(t, transport.Config{}), make([]byte, 4*large)
	r.Expose(r.conn, transport.Bytes(memory[large:2*large]), access.RemoteRead)
	r.Expose(r.conn, transport.Bytes(memory[2*large:3*large]), access.RemoteWrite)
	r.link.feed(announcement(readable, 7, access.RemoteRead, 0))
	r.untilIdle()
	_, err := r.conn.StartRead(7, nil, transport.Bytes(make([]byte, large)))
	r.Must(err)
	r.sends(tt.FrameExpose, tt.FrameExpose, tt.FrameAsk)
	return r, memory
}

func windowLies() map[string][]link.Frame {
	frames := func(f ...link.Frame) []link.Frame { return f }
	ask := func(t link.Ticket, extents ...uint64) link.Frame {
		return tt.Frame(tt.FrameAsk, t, 0, tt.Words(extents...)...)
	}
	write := func(t link.Ticket, count uint64, words ...uint64) link.Frame {
		return tt.Frame(tt.FrameWrite, t, count, tt.Words(words...)...)
	}
	describe := func(parts ...uint64) link.Frame {
		return tt.Frame(tt.FrameDescription, 0, uint64(4+8*len(parts)), append(make([]byte, 4), tt.Words(parts...)...)...)
	}
	listed := announcement(unused, 8, access.RemoteRead, 1)
	return map[string][]link.Frame{
		"ask of no window":             frames(ask(unused, 0, 1)),
		"ask of a message's ticket":    frames(ask(1, 0, 1)),
		"ask beyond the end":           frames(ask(readable, large, 1)),
		"ask at a negative offset":     frames(ask(readable, 1<<64-1, 1)),
		"ask that overflows":           frames(ask(readable, 1<<63-1, 1<<63-1)),
		"ask with half an extent":      frames(ask(readable, 0)),
		"ask without the right":        frames(ask(writable, 0, 1)),
		"too many asks":                slices.Repeat(frames(ask(readable, 0, large)), 33),
		"write without the right":      frames(write(readable, 1, 0, 8, 1)),
		"write beyond the end":         frames(write(writable, 1, large-4, 8, 1<<64-1)),
		"write of too few bytes":       frames(write(writable, 1, 0, 9, 1)),
		"write of absent extents":      frames(write(writable, 1<<60, 0, 8, 1)),
		"let go of an open window":     frames(tt.Frame(tt.FrameLetGo, readable, 0)),
		"let go of no window":          frames(tt.Frame(tt.FrameLetGo, unused, 0)),
		"window with a used ticket":    frames(announcement(readable, 8, access.RemoteRead, 0)),
		"window with an old id":        frames(announcement(unused, 7, access.RemoteRead, 0)),
		"window with a low ticket":     frames(announcement(0, 8, access.RemoteRead, 0)),
		"window with a high ticket":    frames(announcement(link.Tickets, 8, access.RemoteRead, 0)),
		"window with other rights":     frames(announcement(unused, 8, access.RemoteAtomic, 0)),
		"short announcement":           frames(tt.Frame(tt.FrameExpose, unused, 8, 1)),
		"revoke of no window":          frames(tt.Frame(tt.FrameRevoke, unused, 0)),
		"revoke twice":                 slices.Repeat(frames(tt.Frame(tt.FrameRevoke, readable, 0)), 2),
		"nothing served":               frames(tt.Frame(tt.FrameServed, 0, 0)),
		"more served than asked":       slices.Repeat(frames(tt.Frame(tt.FrameServed, 0, 0, make([]byte, 1000)...)), 4),
		"success without the bytes":    frames(tt.Frame(tt.FrameVerdict, 0, 0)),
		"unknown verdict":              frames(tt.Frame(tt.FrameVerdict, 0, 256+1)),
		"verdict twice":                slices.Repeat(frames(tt.Frame(tt.FrameVerdict, 0, 1)), 2),
		"an obligatory ask declined":   frames(tt.Frame(tt.FrameVerdict, 0, 3)),
		"list without a description":   frames(listed),
		"description cut short":        frames(tt.Frame(tt.FrameDescription, 0, 20, 0, 0, 0, 0), listed),
		"description beyond its size":  frames(tt.Frame(tt.FrameDescription, 0, 2, 0, 0, 0)),
		"description of two sizes":     frames(tt.Frame(tt.FrameDescription, 0, 20, 0), tt.Frame(tt.FrameDescription, 0, 21, 0)),
		"descriptor beyond the end":    frames(tt.Frame(tt.FrameDescription, 0, 4, 9, 0, 0, 0), listed),
		"parts that do not add up":     frames(describe(4096, (large-1)<<32), listed),
		"pieces that overflow":         frames(describe(4096, 0, 1<<62, 4, 4), listed),
		"a vast description, cut away": frames(tt.Frame(tt.FrameDescription, 0, 1<<62, 0, 0, 0, 0), listed),
	}
}

func TestViolationsAboutWindows(t *testing.T) {
	for name, lies := range windowLies() {
		t.Run(name, func(t *testing.T) {
			r, memory := withWindows(t)
			r.link.change(func() { r.link.full, r.link.in = true, lies })
			r.Is("Recv", tt.Expect(r.Ctx, r.conn, 2, 0, 0), transport.ErrProtocol)
			if r.until("the link is closed", func() bool { return r.link.closed }); bytes.Count(memory, []byte{0}) != len(memory) {
				t.Error("the memory was written")
			}
		})
	}
}

// FuzzWindowFrames gives the engine any two frames. They may write only the window for writing, and read only the other.
func FuzzWindowFrames(f *testing.F) {
	for _, lies := range windowLies() {
		a, b := lies[0], lies[len(lies)-1]
		f.Add(a.Kind, uint16(a.Ticket), a.Word, a.Payload, b.Kind, uint16(b.Ticket), b.Word, b.Payload)
	}
	f.Add(tt.FrameWrite, uint16(writable), uint64(1), tt.Words(large-8, 8, 1<<64-1), tt.FrameAsk, uint16(readable), uint64(0), tt.Words(1, large-1))
	f.Fuzz(func(t *testing.T, kind uint8, ticket uint16, word uint64, payload []byte, kind2 uint8, ticket2 uint16, word2 uint64, payload2 []byte) {
		r, memory := withWindows(t)
		copy(memory[large:], bytes.Repeat([]byte{1}, large))
		want := slices.Clone(memory)
		r.link.feed(
			tt.Frame(kind, link.Ticket(ticket), word, payload[:min(len(payload), link.MinPayload)]...),
			tt.Frame(kind2, link.Ticket(ticket2), word2, payload2[:min(len(payload2), link.MinPayload)]...))
		r.until("the frames are read", func() bool { return r.link.stopped || r.link.armed && len(r.link.in) == 0 })
		r.link.hangUp()
		if <-r.conn.Done(); !errors.Is(r.conn.Err(), transport.ErrProtocol) {
			r.Is("the end", r.conn.Err(), transport.ErrPeerLost)
		}
		if copy(want[2*large:3*large], memory[2*large:]); !bytes.Equal(memory, want) {
			t.Error("memory outside the window for writing has changed")
		}
		for _, f := range r.link.out {
			if f.Kind == tt.FrameServed && bytes.Count(f.Payload, []byte{1}) != len(f.Payload) {
				t.Error("memory outside the window for reading was served")
			}
		}
	})
}
