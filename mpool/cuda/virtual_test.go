package cuda_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/cudrv/cudatest"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/transport"
)

const page = cudatest.PageSize

func replacePage(t *testing.T, p cuda.Ptr, hasFile bool) {
	check(t, errors.Join(rig.Other.UnmapPage(cudrv.Ptr(p)), rig.Other.MapPage(cudrv.Ptr(p), hasFile)))
}

func TestManyMappingsAreOneReadOnlyCopy(t *testing.T) {
	const pages = 9
	p := startPeer(t, peerConfig{})
	m, _ := foreign(t, cudrv.Virtual, pages*page)
	rig.Take()
	for seed := 300; seed < 303; seed++ {
		if status, _ := p.deliver(fill(must(cuda.Wrap(m.Ptr()+5, m.Len()-9)), seed), seed, ipc); status.Fallback != nil {
			t.Errorf("got the fallback %v", status.Fallback)
		}
	}
	ours, theirs := rig.Take(), p.ask(command{Action: calls}).Calls
	if ours["ExportFile"] != pages || ours["Copy"] != 0 || theirs["MapFile"] != pages || theirs["MapFileWritable"] != 0 || theirs["Copy"] != 3 {
		t.Errorf("we made the driver calls %v, and the peer %v", ours, theirs)
	}
}

func TestMappingsOfDifferentSizesAndReservations(t *testing.T) {
	p := startPeer(t, peerConfig{})
	large := expandable(25 * mib)
	defer large.free()
	p.deliver(fill(large.device, 300), 300, ipc)

	uneven, _ := foreign(t, cudrv.Virtual, 4*page)
	base := cudrv.Ptr(uneven.Ptr())
	check(t, errors.Join(otherContext().Unmap(base+page, 2*page), otherContext().MapNew(base+page, 2*page)))
	m := must(cuda.Wrap(uneven.Ptr(), 4*page))
	for _, from := range []int{3*page + 1, 2 * page, page - 1} {
		p.deliver(fill(m.Slice(from, 4*page), 301), 301, ipc)
	}
	p.deliver(large.device, 300, ipc)
}

func TestListPassesOnlyTheMappingsThatItTouches(t *testing.T) {
	p := startPeer(t, peerConfig{})
	m, _ := foreign(t, cudrv.Virtual, 9*page)
	first, last := fill(m.Slice(0, 64*kib), 1), fill(m.Slice(8*page-kib, 8*page+kib), 1)
	p.tell(command{Action: receive, Size: first.Len() + last.Len(), Seed: 1})
	rig.Take()
	p.wait(p.conn.StartSend(dataTag, transport.List([]transport.Buf{transport.Device(last), transport.Device(first)})))
	if r, calls := p.reply(), rig.Take(); r.Path != ipc || calls["ExportFile"] != 3 {
		t.Errorf("got %+v and the driver calls %v", r, calls)
	}
}

func TestReplacedMapping(t *testing.T) {
	p := startPeer(t, peerConfig{})
	whole, _ := foreign(t, cudrv.Virtual, 3*page)
	base := whole.Ptr()
	for seed := 300; seed < 306; seed++ {
		m := fill(must(cuda.Wrap(base, 3*page)), seed)
		p.deliver(m, seed, ipc)
		persistent := must(p.conn.NewSend(dataTag, transport.Device(m)))
		others := [3]cuda.Memory{must(cuda.Wrap(base, 3*page)), must(cuda.Wrap(base, 3*page)), must(cuda.Wrap(base, 3*page))}

		replacePage(t, base+cuda.Ptr((1+seed)%3*page), true)
		wantError(t, persistent.Start(), transport.ErrStale)
		persistent.Free()
		_, err := others[0].Region()
		wantError(t, err, cuda.ErrFreed)
		_, err = p.conn.StartSend(dataTag, transport.Device(others[1]))
		wantError(t, err, cuda.ErrFreed)
		_, err = p.conn.Expose(transport.Strided(transport.Device(others[2]), 3, 1, page), access.RemoteRead)
		wantError(t, err, cuda.ErrFreed)
	}
	if calls := p.ask(command{Action: calls}).Calls; calls["MapFile"] != 3+5 || calls["Unmap"] < 5 {
		t.Errorf("the peer made the driver calls %v", calls)
	}
}

func TestReplacedMappingIsStaleHoweverManyThereAre(t *testing.T) {
	from, _ := connPair(t)
	for _, pages := range []int{1, 2} {
		m, _ := foreign(t, cudrv.Virtual, pages*page)
		replacePage(t, m.Ptr(), true)
		check(t, rig.Other.ProtectPage(cudrv.Ptr(m.Ptr()), cudrv.NoAccess)) // as it is until cuMemSetAccess
		_, err := from.StartSend(dataTag, transport.Device(m))
		wantError(t, err, transport.ErrStale)
		wantError(t, err, cuda.ErrFreed)
	}
}

func TestGapIsRefusedByWrap(t *testing.T) {
	m, _ := foreign(t, cudrv.Virtual, 3*page)
	base := m.Ptr()
	check(t, rig.Other.UnmapPage(cudrv.Ptr(base+page)))
	defer func() { check(t, rig.Other.MapPage(cudrv.Ptr(base+page), true)) }()
	_, err := cuda.Wrap(base, 3*page)
	if wantError(t, err, cuda.ErrNotDeviceMemory); !strings.Contains(err.Error(), "gap") {
		t.Errorf("the error is %q", err)
	}
	must(cuda.Wrap(base, page))
}

func TestProtectedMappingIsAFault(t *testing.T) {
	p := startPeer(t, peerConfig{})
	m, _ := foreign(t, cudrv.Virtual, 3*page)
	fill(m, 300)
	protect := func(a cudrv.Access) { check(t, rig.Other.ProtectPage(cudrv.Ptr(m.Ptr())+page, a)) }
	wantFault := func(_ transport.Request, err error) {
		t.Helper()
		if wantError(t, err, transport.ErrFault); !strings.Contains(err.Error(), "cuMemSetAccess") {
			t.Errorf("the error is %q", err)
		}
	}
	whole, list := transport.Device(m), transport.Strided(transport.Device(m), 3, kib, page)

	protect(cudrv.NoAccess)
	rig.FailNext("Access", 2, cudrv.OutOfMemory)
	for range 2 {
		_, err := p.conn.StartSend(dataTag, list)
		wantError(t, err, cudrv.OutOfMemory)
	}
	wantFault(p.conn.StartSend(dataTag, list))
	wantFault(p.conn.StartWrite(1, nil, whole))

	protect(cudrv.ReadOnly)
	p.deliver(m, 300, ipc)
	wantFault(p.conn.StartRecv(dataTag, list))
	wantFault(p.conn.NewRecv(dataTag, whole))
	wantFault(p.conn.StartRead(1, nil, list))
	_, err := p.conn.Expose(whole, access.RemoteWrite)
	wantFault(transport.Request{}, err)
	must(p.conn.Expose(whole, access.RemoteRead)).Revoke()
	p.collect(m.Slice(0, page), 301, ipc)

	protect(cudrv.ReadWrite)
	p.collect(m, 302, ipc)
	rig.Take()
	if p.collect(m, 303, ipc); rig.Take()["Access"] != 0 {
		t.Error("the driver was asked again for rights that it had granted")
	}
}

func TestMappingWithoutFileGoesThroughTheGPU(t *testing.T) {
	p := startPeer(t, peerConfig{})
	m, _ := foreign(t, cudrv.Virtual, 3*page)
	base := m.Ptr()
	replacePage(t, base+page, false)
	status, _ := p.deliver(fill(must(cuda.Wrap(base, 3*page)), 300), 300, ipc)
	if wantError(t, status.Fallback, cuda.ErrNotExportable); !strings.Contains(status.Fallback.Error(), "POSIX_FILE_DESCRIPTOR") {
		t.Errorf("the reason is %q", status.Fallback)
	}
}

func TestUnmappableFileIsStagedAndTriedAgain(t *testing.T) {
	a := newAllocators(t)
	p := startPeer(t, peerConfig{})
	b := a.forTest(t, inGPUPool, cut{}, mib, 7)
	collect := func() transport.Status {
		p.tell(command{Action: echo, In: inVirtual, Size: mib, Rounds: 1, Sends: true})
		defer p.reply()
		return must(exchange(p.conn, b.Buf, false, 1, 1))
	}
	restore := rig.Fail("MapFile", cudrv.NotPermitted)
	status := collect()
	restore()
	if wantError(t, status.Fallback, cudrv.NotPermitted); status.Path != staged {
		t.Errorf("took the path %v", status.Path)
	}
	eventually(t, "the direct path is back", func() bool { return collect().Path == ipc })
}

func TestForgetLeavesVirtualMemoryValid(t *testing.T) {
	p := startPeer(t, peerConfig{})
	m, _ := foreign(t, cudrv.Virtual, 4*page)
	idle, exposed := fill(m.Slice(0, 3*page), 300), fill(m.Slice(3*page, 4*page), 301)
	p.deliver(idle, 300, ipc)
	w := must(p.conn.Expose(transport.Device(exposed), access.RemoteRead))
	defer w.Revoke()
	cuda.Forget(m.Ptr())
	if calls := p.ask(command{Action: calls}).Calls; calls["Unmap"] != 3 {
		t.Errorf("the peer made the driver calls %v", calls)
	}
	wantPath(t, "the read", p.ask(command{Action: read, Window: w.ID(), Size: page, Seed: 301}), ipc, false)
	p.deliver(idle, 300, ipc)
}

func TestMemoryOfAnotherContext(t *testing.T) {
	a := newAllocators(t)
	p := startPeer(t, peerConfig{})
	gpu()
	ptr, stream, destroy, err := rig.Other.InOtherContext(2 * mib)
	check(t, err)
	defer func() { check(t, destroy()) }()
	m := must(cuda.Wrap(cuda.Ptr(ptr), 2*mib))
	defer cuda.Forget(m.Ptr())
	_, err = p.conn.StartSend(dataTag, transport.Device(m.After(cuda.Stream(stream))))
	if err == nil || !strings.Contains(err.Error(), "another context") || !strings.Contains(err.Error(), "AfterEvent") {
		t.Errorf("a send after its stream gives %v", err)
	}
	p.deliver(fill(m, 300), 300, ipc)

	// A kernel of the primary context would fault on it.
	from, to := connPair(t)
	b := a.forTest(t, inGPUPool, cut{Blocks: 20}, 2*mib, 301)
	send := must(from.StartSend(dataTag, b.Buf))
	defer send.Free()
	status := p.wait(to.StartRecv(dataTag, transport.Device(m)))
	if check(t, holds(m, 301)); status.Path != ipc || status.Fallback == nil || !strings.Contains(status.Fallback.Error(), "another context") {
		t.Errorf("a list into it gives %+v", status)
	}
}
