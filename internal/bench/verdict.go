package bench

import "fmt"

// Verdict says in words whether sending from read-only shared memory was slower than from private memory, and why.
// It compares the largest size for which results has both, and returns nothing if there is none.
func Verdict(results []SendResult) (lines []string) {
	byCase := map[Case]SendResult{}
	for _, r := range results {
		byCase[r.Case] = r
	}
	like := func(r SendResult, kind Kind) (SendResult, bool) {
		r.Buffer = kind
		other := byCase[r.Case]
		return other, other.BytesPerSecond > 0
	}
	var readOnly SendResult
	for _, r := range results {
		if _, ok := like(r, Anon); ok && r.Buffer == ShmRO && r.Size > readOnly.Size {
			readOnly = r
		}
	}
	anon, ok := like(readOnly, Anon)
	if !ok {
		return nil
	}

	ratio := readOnly.BytesPerSecond / anon.BytesPerSecond
	answer := "No"
	if ratio < 0.9 { // Closer figures change places from run to run.
		answer = "Yes"
	}
	lines = append(lines,
		"Is sending from read-only shared memory slower than from malloc?",
		fmt.Sprintf("%s: at %v it has %.2f times the bandwidth of private memory.", answer, readOnly.Size, ratio))
	if shm, ok := like(readOnly, Shm); ok {
		lines = append(lines, fmt.Sprintf("It has %.2f times that of writable shared memory.", readOnly.BytesPerSecond/shm.BytesPerSecond))
	}
	lines = append(lines, "  shm-ro: "+readOnly.explain(), "  anon:   "+anon.explain())
	if readOnly.Node != anon.Node {
		lines = append(lines, fmt.Sprintf("Their pages are on different NUMA nodes, %s and %s.", readOnly.Node, anon.Node))
	}
	return lines
}

var pathMeanings = map[string]string{
	"eager":        "messages this small are copied through the connection, whatever their memory",
	"mapped":       "the receiver maps the file read-only, once, and copies from it; no write right is needed",
	"cross-memory": "the kernel pins and copies the pages for each message (process_vm_readv)",
	"pipelined":    "each message is copied twice, in pieces, through the connection",
	"rdma-read":    "the network card reads it, with a cached read-only key",
	"socket":       "the kernel copies each message twice",
}

func (r SendResult) explain() string {
	text, ok := pathMeanings[r.Path]
	if !ok {
		text = "it takes the " + r.Path + " path"
	}
	switch {
	case r.Fallback != "":
		text += ", because of this: " + r.Fallback
	case r.Path == "pipelined":
		text += ", which measured that to be the faster way"
	}
	return text
}
