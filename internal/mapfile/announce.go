package mapfile

import (
	"sync"

	"golang.org/x/sys/unix"
)

// announced holds the descriptors of the files that the library itself has made.
var announced = struct {
	sync.Mutex
	files map[ID]int
}{files: map[ID]int{}}

// Announce says that fd stays open until withdraw is called, so that its file
// is found without a search.
func Announce(fd int) (withdraw func()) {
	var st unix.Stat_t
	_ = unix.Fstat(fd, &st) // a wrong ID only brings the search back
	id := ID{st.Dev, st.Ino}
	announced.Lock()
	defer announced.Unlock()
	announced.files[id] = fd
	return func() {
		announced.Lock()
		defer announced.Unlock()
		delete(announced.files, id)
	}
}

func announcedFile(id ID) (fd int, ok bool) {
	announced.Lock()
	defer announced.Unlock()
	fd, ok = announced.files[id]
	return fd, ok
}
