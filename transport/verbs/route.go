package verbs

import (
	"cmp"
	"encoding/binary"
	"fmt"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
)

// endpoint is what one side tells the other about its queue pairs.
type endpoint struct {
	GID         [16]byte
	FlagsAddr   uint64
	FlagsKey    uint32
	QPNs        [queueKinds]uint32
	PSN         uint32
	MaxMessage  uint32
	LID, MTU    uint16
	Depth, PKey uint16
	MaxReads    uint8
	Fabric      fabric
	NeedsGRH    bool
}

// mask24 covers queue pair numbers and packet sequence numbers.
const mask24 = 1<<24 - 1

func (e endpoint) encode() []byte {
	b, _ := binary.Append(nil, le, e) // it fails only for types without a fixed size
	return b
}

func parseEndpoint(b []byte) (e endpoint, err error) {
	n, err := binary.Decode(b, le, &e)
	if err != nil || n != len(b) {
		return e, link.Violation("an endpoint of %d bytes", len(b))
	}
	// Queue pairs 0 and 1 manage the fabric, and the last number means multicast.
	if min(e.QPNs[0], e.QPNs[1]) < 2 || max(e.QPNs[0], e.QPNs[1]) >= mask24 || e.PSN > mask24 || !validMTU(int(e.MTU)) || !validDepth(int(e.Depth)) ||
		e.MaxReads == 0 || e.MaxMessage < slotSize || int(e.Fabric) >= len(fabricNames) {
		return e, link.Violation("an endpoint with a value out of range: %+v", e)
	}
	return e, nil
}

// fullMember is the bit of a partition key without which a port can talk only to ports that have it.
const fullMember = 0x8000

// routeBetween leaves out what is this side's own choice, and the queue pair.
func routeBetween(ours, theirs endpoint, routerLID uint16) (ibv.Route, error) {
	r := ibv.Route{
		Global:   ours.Fabric != infiniBand || ours.NeedsGRH || theirs.NeedsGRH,
		MTU:      int(min(ours.MTU, theirs.MTU)),
		MaxReads: int(min(ours.MaxReads, theirs.MaxReads)),
		PSN:      ours.PSN,
		PeerGID:  theirs.GID,
		PeerLID:  theirs.LID,
		PeerPSN:  theirs.PSN,
	}
	switch {
	case ours.Fabric != theirs.Fabric:
		return r, fmt.Errorf("verbs: this end uses %v and the other %v; "+
			"choose alike with Config.DeviceName and Config.GIDIndex", ours.Fabric, theirs.Fabric)
	case ours.Fabric != infiniBand:
		return r, nil
	case subnetOf(ours.GID) != subnetOf(theirs.GID):
		// The peer's LID means nothing here. A floating LID does, where routers have those.
		floating := binary.BigEndian.Uint16(theirs.GID[4:])
		if r.Global, r.PeerLID = true, cmp.Or(routerLID, floating); r.PeerLID == 0 {
			return r, fmt.Errorf("verbs: this end is in the InfiniBand subnet %x and the other in %x; set Config.RouterLID at both "+
				"to the LID of that side's router, or Config.GIDIndex to an entry with a floating LID", ours.GID[:8], theirs.GID[:8])
		}
	case ours.PKey|fullMember != theirs.PKey|fullMember || (ours.PKey|theirs.PKey)&fullMember == 0:
		return r, fmt.Errorf("verbs: this end has the partition key %#04x and the other %#04x, which cannot talk to each other; "+
			"set Config.PKey at both to the job's partition", ours.PKey, theirs.PKey)
	}
	return r, nil
}

// subnetOf is a GID's prefix without the two bytes that may hold a floating LID.
func subnetOf(gid [16]byte) uint64 { return binary.BigEndian.Uint64(gid[:]) &^ 0xffff0000 }
