package verbs

import (
	"testing"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// readThroughWindow exposes src, reads it and revokes it.
func readThroughWindow(t *testing.T, owner, reader *transport.Conn, src transport.Buf, rights access.Flags, dst []byte) {
	t.Helper()
	w, err := owner.Expose(src, rights)
	check(t, err)
	defer w.Revoke()
	read, err := reader.StartRead(w.ID(), nil, transport.Bytes(dst))
	check(t, err)
	defer read.Free()
	if status, err := read.Wait(t.Context()); err != nil || status.Path != transport.PathRDMARead {
		t.Fatalf("the read ends with %+v and %v", status, err)
	}
}

func TestWindowsAndListsOfCachedMemoryRegisterNothing(t *testing.T) {
	cfg := onDevice(t, rdma.Config{})
	owner, reader := pair(t, cfg, Config{})
	const size = 64 << 10
	memory, dst := sourceInPool(t, 4*size), make([]byte, size)
	readThroughWindow(t, owner, reader, transport.Bytes(memory), access.RemoteRead, make([]byte, len(memory)))
	readThroughWindow(t, owner, reader, transport.Bytes(memory[:size]), access.RemoteRead, dst)
	before := cfg.Device.Cache().Stats()
	for round := 1; round <= verbstest.Rounds(100); round++ {
		readThroughWindow(t, owner, reader, tt.Blocks(memory[round:], size, 2048).Fill(round).Buf, access.RemoteRead, dst)
		check(t, tt.Verify(dst, size, round))
	}
	if after := cfg.Device.Cache().Stats(); after.Misses != before.Misses {
		t.Errorf("the windows have made %d registrations", after.Misses-before.Misses)
	}
}

func TestOnlyAWindowForWritingGetsAKeyThatWrites(t *testing.T) {
	for _, c := range []struct {
		rights         access.Flags
		push, writeKey bool
	}{
		{access.RemoteRead, true, false},
		{access.RemoteRead | access.RemoteWrite, false, false},
		{access.RemoteRead | access.RemoteWrite, true, true},
	} {
		cfg := onDevice(t, rdma.Config{})
		cfg.AllowPush = c.push
		owner, reader := pair(t, cfg, Config{})
		memory := verbstest.Anonymous(t, 4*large)
		for _, src := range []transport.Buf{transport.Bytes(memory[:large]), tt.Blocks(memory, large, 1024).Buf} {
			readThroughWindow(t, owner, reader, src, c.rights, make([]byte, large))
		}
		writeKey := false
		for flags := range cfg.Device.Cache().Stats().BytesByFlags {
			writeKey = writeKey || flags&access.RemoteWrite != 0
		}
		if writeKey != c.writeKey {
			t.Errorf("%+v: the cache holds %v", c, cfg.Device.Cache().Stats().BytesByFlags)
		}
	}
}
