package cpu

import _ "unsafe" // for go:linkname

// YieldLocally lets the goroutines run that wait for this processor. Unlike runtime.Gosched
// it wakes no thread, and the caller stays with the processor. The runtime keeps it open to linkname.
//
//go:linkname YieldLocally runtime.goyield
func YieldLocally()
