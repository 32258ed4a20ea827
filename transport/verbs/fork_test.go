//go:build cgo

package verbs

import (
	"os"
	"os/exec"
	"testing"

	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

var forkingClient = tt.NewClient("forking client", func(a *tt.Actor, _ *transport.Conn) error {
	const firstExtraFile = 3
	a.Say("forked", verbstest.ForkIdler(firstExtraFile))
	a.AwaitCue()
	return nil
})

func TestKilledPeerIsLostThoughItsForkLives(t *testing.T) {
	verbstest.Need(t)
	f := subject.Fixture(t)
	lifeline, held, err := os.Pipe()
	f.Must(err)
	defer lifeline.Close()
	defer held.Close()
	child, c := f.Connect(forkingClient, tt.Script{Prepare: func(cmd *exec.Cmd) { cmd.ExtraFiles = []*os.File{lifeline} }})
	child.Says("forked <nil>")
	recv := f.StartRecv(c, 1, nil)
	child.Kill()
	f.Fails(recv, transport.ErrPeerLost)
}
