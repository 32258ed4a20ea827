//go:build cgo

package cuda_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/cudrv/cudatest"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/transport"
)

func needRealDriver(t *testing.T) cudatest.Real {
	if !rig.Real {
		testenv.Need(t, testenv.CUDA, errors.New("only the real driver has contexts, modules and graphs; see scripts/gpu-tests"))
	}
	gpu()
	return cudatest.Real{}
}

func TestVariablesAndMemoryOfGraphs(t *testing.T) {
	const size = cudatest.VariableSize
	other := needRealDriver(t)
	ofGraph := must(other.AllocInGraph(size))
	defer func() { check(t, other.Free(cudrv.StreamOrdered, ofGraph, size)) }()
	for name, at := range map[string]cudrv.Ptr{"variable": must(other.Variable()), "graph": ofGraph} {
		t.Run(name, func(t *testing.T) {
			p, m := startPeer(t, peerConfig{}), must(cuda.Wrap(cuda.Ptr(at), size))
			status, _ := p.deliver(fill(m, 300), 300, ipc)
			t.Logf("it is %v memory, with the fallback %v", m.Kind(), status.Fallback)
			p.collect(m, 301, ipc)
			p.tell(command{Action: send, Size: size, Seed: 302, Cut: cut{Blocks: 17}})
			p.wait(p.conn.StartRecv(dataTag, transport.Device(m)))
			p.reply()
			check(t, holds(m, 302))
		})
	}
}

func TestCallersContextIsUnchanged(t *testing.T) {
	other := needRealDriver(t)
	pool, p := newPool(t, cuda.PoolConfig{}), startPeer(t, peerConfig{})
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	try := func() {
		before := other.CurrentContext()
		check(t, exercise(pool, 1000))
		b := alloc(t, pool, mib)
		p.deliver(fill(b.Memory, 300).After(0), 300, transport.PathDeviceIPC)
		p.collect(b.Memory, 301, transport.PathDeviceIPC)
		if after := other.CurrentContext(); after != before {
			t.Errorf("the current context went from %#x to %#x", before, after)
		}
	}
	try()
	destroy := must(other.OwnContext())
	try()
	check(t, destroy())
}
