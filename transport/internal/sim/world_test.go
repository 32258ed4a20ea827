package sim

import (
	"context"
	"math/rand/v2"
	"reflect"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/lock"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

const (
	eagerLimit   = link.MinPayload
	closeTimeout = 10 * quietAfter
)

// setup is what a seed chooses once. The fields that end in Every are odds, and 0 means never.
type setup struct {
	oneProcess               bool
	rounds, programs         int // before the last round; at most, for each side and round
	ringSize                 int
	lane                     laneKind
	hostPath                 link.Path // of shmLane
	catches, nudges, pushes  bool
	slowShutdown             bool // it lasts until the peer has read all frames
	racesSends               bool // which rules out ProbeAny, since nobody must take those messages
	tags                     int
	largeEvery, deviceEvery  int
	failEvery, rashFreeEvery int
	listEvery, windowEvery   int
}

type world struct {
	scheduler
	setup   setup
	reached *coverage
	sides   [2]*side

	buffers    map[*byte]*buffer // by their last byte
	allBuffers []*buffer
	bindings   []*binding // by descriptor
	runs       []*run     // by id
	moment     int        // orders the calls
	epoch      int        // counts the audits

	stalling bool // the streams and bindings of sluggish buffers stand still
	cut      bool // the link is gone, as when a process dies
}

// A side is one end of the connection, with its program.
type side struct {
	domain
	*world
	peer    *side
	cfg     engine.Config
	link    *end
	conn    *transport.Conn
	done    <-chan struct{}
	process *wait.Process
	out     flow

	requests     []*request
	claims       []*claim
	calls        []*call
	windows      []*window
	uses         []*use
	watched      bool // by a queue
	revoking     int  // calls of Revoke
	cutsOff      bool // one of them may have outlasted its timeout
	closing      bool // Close was called
	broken       bool // its link has reported a violation
	closeWasLate bool // it took its whole timeout
	drained      bool // it has taken all that had arrived before the end
	closeBegan   time.Duration
}

func simulate(seed uint64, reached *coverage, tracing bool) *world {
	w := &world{reached: reached, buffers: map[*byte]*buffer{}}
	s := &w.scheduler
	s.Rand, s.tracing = rand.New(rand.NewPCG(seed, 0)), tracing
	s.pace = pace{pick(s, 1, 1, 2, 8), pick[time.Duration](s, 1, 3, 10, 40) * time.Microsecond, pick(s, 1, 2, 6), s.oneIn(3)}
	w.setup = setup{
		oneProcess: s.oneIn(3), ringSize: pick(s, 1, 1, 2, 8, 20, 200), lane: pick(s, noLane, shmLane, shmLane, rdmaLane),
		catches: !s.oneIn(3), nudges: s.oneIn(2), pushes: s.oneIn(2), slowShutdown: s.oneIn(3), racesSends: s.oneIn(8), rounds: pick(s, 0, 0, 0, 0, 2, 5), programs: 4,
		hostPath:   pick(s, link.Mapped, link.CrossMemory),
		tags:       1 + s.IntN(3),
		largeEvery: pick(s, 1, 2, 2, 8), deviceEvery: pick(s, 0, 2, 5), failEvery: pick(s, 0, 4, 16), rashFreeEvery: pick(s, 0, 0, 2),
		listEvery: pick(s, 0, 1, 3), windowEvery: pick(s, 0, 0, 2, 6),
	}
	if w.setup.rounds == 0 { // short runs try many more endings
		w.setup.programs = 1
	}
	w.spawn("director", nil, w.direct)
	w.run()
	return w
}

func (w *world) reach(o outcome) { w.reached[o]++ }

func (w *world) connect() {
	s := &w.scheduler
	for i, name := range []string{"a", "b"} {
		w.sides[i] = &side{domain: domain{name: name}, world: w, cfg: engine.Config{
			Forbid:             pick(s, 0, 0, 0, 0, 0, 0, link.Pipelined, link.Staged, link.Path(s.Uint32())&link.AllPaths&^link.Eager),
			MaxMessageBytes:    pick[int64](s, 0, 0, 0, 0, 0, 500, 3000),
			MaxUnexpectedBytes: pick[int64](s, 0, 0, 1, 2000, 8000),
			MaxLargeMessages:   pick(s, 0, 0, 0, 0, 1, 3),
			CloseTimeout:       closeTimeout,
		}}
		if w.oneIn(10) { // which leaves little room for the descriptions of lists
			w.sides[i].cfg.MaxTotalUnexpectedBytes = 32 << 10
		}
		w.sides[i].link = &end{side: w.sides[i]}
	}
	process := wait.NewProcess(s)
	for i, a := range w.sides {
		a.peer, a.out.sources = w.sides[1-i], map[int]*source{}
	}
	for _, a := range w.sides {
		if !w.setup.oneProcess {
			process = wait.NewProcess(s)
		}
		w.current.domain = &a.domain // for the timer and the goroutine to inherit
		c := engine.Open(a.link.withAbilities(), a.cfg, a.peer.cfg.Limits(), process)
		a.conn, a.mu = (*transport.Conn)(c), (*lock.Mutex)(reflect.ValueOf(c).Elem().FieldByName("mu").Addr().UnsafePointer())
		a.process, a.done = process, a.conn.Done()
		w.domains = append(w.domains, &a.domain)
	}
	w.current.domain = nil
}

// direct runs some rounds, the last of which ends the connection, and clears up.
func (w *world) direct() {
	w.connect()
	if a := w.sides[0]; w.oneIn(100) && a.peer.cfg.Limits().MaxUnexpectedBytes > 1<<20 {
		a.goDo(a.flood)
		w.settle()
	}
	if w.setup.lane == shmLane && !w.oneIn(3) {
		for _, a := range w.sides {
			a.warmUp()
		}
		if a := w.sides[0]; w.setup.windowEvery > 0 && w.setup.listEvery == 0 {
			a.goDo(a.warmUpReads)
			w.settle()
		}
	}
	for range w.setup.rounds {
		w.round(func(*side) {})
	}
	w.round(func(a *side) {
		if w.oneIn(4) || a.peer.frozen {
			w.sleep(w.delay())
		} else {
			a.awaitDelicateMoment()
		}
		pick(&w.scheduler, a.goClose, a.goClose, a.goClose, a.closeBoth, a.kill, a.peer.kill, a.breakLink, a.peer.breakLink)()
	})
	for _, finish := range []func(*side){(*side).program, (*side).drain, (*side).close, (*side).freeAll} {
		for _, a := range w.sides {
			a.goDo(func() { finish(a) })
		}
		w.settle()
		w.audit()
	}
	w.auditEnd()
}

// warmUp sends large messages until a relay is about to be tried, or has had a chance to win.
func (a *side) warmUp() {
	const tag = 60
	count := pick(&a.scheduler, 19, 19, 23)
	a.goDo(func() {
		for range count {
			s := a.newSource(tag, true, false)
			s.sluggish, s.faulty = false, false
			a.block(context.Background(), "Send", a.begin(tag, s.buffer, s), func() (int, error) { return 0, a.conn.Send(context.Background(), tag, s.bytes) })
		}
	})
	a.peer.goDo(func() {
		for range count {
			a.peer.newRecv(tag)
		}
	})
	a.settle()
}

// round starts programs on both sides, disturbs them, and checks whenever all is quiet.
func (w *world) round(disturb func(*side)) {
	w.stalling = w.oneIn(3)
	for _, a := range w.sides {
		for range w.IntN(w.setup.programs + 1) {
			a.goDo(a.program)
		}
	}
	a := w.sides[w.IntN(2)]
	if w.sleep(w.delay()); !w.setup.oneProcess && w.oneIn(3) {
		w.stop(a.peer)
		a.goDo(a.program)
		w.sleep(w.delay())
	}
	disturb(a)
	w.settle()
	if (a.closing || a.revoking > 0) && a.peer.frozen && (a.link.invitations > 0 || w.oneIn(2)) {
		a.cutsOff = a.cutsOff || a.revoking > 0 && w.setup.lane == rdmaLane
		w.sleep(closeTimeout + quietAfter)
		w.settle()
	}
	if w.stalling || a.frozen || a.peer.frozen {
		w.audit()
		w.log("everything goes on")
		w.stalling, a.frozen, a.peer.frozen = false, false, false
		w.settle()
	}
	w.audit()
}

// stop freezes a side, if possible at the worst moment: when it has been invited to push.
func (w *world) stop(a *side) {
	if w.setup.lane == shmLane && w.setup.pushes {
		w.untilOrLate(func() bool { return a.peer.link.invitations > 0 })
	}
	w.log("%s is stopped", a.name)
	a.frozen = true
}

// awaitDelicateMoment has a receive a large message, and returns in the middle of
// that, or just after it, when the answer may still wait for room.
func (a *side) awaitDelicateMoment() {
	const tag = 50
	received, middle := false, a.setup.lane != noLane && !a.oneIn(3)
	a.peer.goDo(func() { a.peer.sendWith(tag, true) })
	a.goDo(func() {
		for i := 0; i < 20 && !middle; i++ {
			a.newSend(tag, false)
		}
		a.recvWith(tag)
		received = true
	})
	a.untilOrLate(func() bool { return received || middle && len(a.link.transfers)+a.link.invitations > 0 })
	if a.link.invitations > 0 && !a.setup.oneProcess && !a.oneIn(4) {
		a.stop(a.peer)
	}
}

func (w *world) untilOrLate(moment func() bool) {
	late := false
	w.after(quietAfter/2, func() { late = true })
	w.until(func() bool { return late || moment() })
}

func (a *side) goDo(f func()) { a.spawn("caller", &a.domain, f) }

func (a *side) goClose() {
	for range 1 + a.IntN(2) {
		a.goDo(a.close)
	}
}

func (a *side) closeBoth() {
	a.goClose()
	a.peer.goClose()
}

// kill cuts the link. The victim runs again only after the survivor has been judged.
func (a *side) kill() {
	a.log("%s is killed", a.name)
	a.cut, a.frozen = true, !a.setup.oneProcess
}

func (a *side) breakLink() {
	a.log("%s gets garbage", a.name)
	a.broken = true
	a.link.wake()
}
