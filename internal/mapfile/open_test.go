package mapfile

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/goheap"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func mapNewFile(t *testing.T) (*os.File, access.Mapping) {
	path := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(path, []byte("mapped"), 0o600))
	f, err := os.Open(path)
	must(t, err)
	b, err := unix.Mmap(int(f.Fd()), 0, 6, unix.PROT_READ, unix.MAP_SHARED)
	must(t, err)
	t.Cleanup(func() { _, _ = unix.Munmap(b), f.Close() })
	m, err := access.Query(goheap.Address(b))
	must(t, err)
	return f, m
}

func TestOpen(t *testing.T) {
	for name, tc := range map[string]struct{ closed, replaced bool }{
		"by path": {true, false}, "by descriptor": {false, true}, "lost": {true, true},
	} {
		t.Run(name, func(t *testing.T) {
			f, m := mapNewFile(t)
			if tc.closed {
				must(t, f.Close())
			}
			if tc.replaced {
				must(t, os.Remove(m.Path), os.WriteFile(m.Path, []byte("impostor"), 0o600))
			}
			got, err := Open(m, false)
			if tc.closed && tc.replaced {
				if !errors.Is(err, ErrNotFound) {
					t.Fatalf("got %v", err)
				}
				return
			}
			must(t, err)
			defer got.Close()
			if text, err := io.ReadAll(got); string(text) != "mapped" {
				t.Errorf("read %q, %v", text, err)
			}
			if _, err := got.WriteString("x"); err == nil {
				t.Error("the file is writable")
			}
		})
	}
}

func TestHoldKeepsLocks(t *testing.T) {
	f, m := mapNewFile(t)
	must(t, unix.FcntlFlock(f.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}))
	file, err := hold(m)
	must(t, err)
	file.Release()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	must(t, unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, &lock))
	if lock.Type != unix.F_RDLCK || len(held.files) != 0 {
		t.Errorf("lock type %d, %d files held", lock.Type, len(held.files))
	}
}

func TestSettledStampMovesWithTheNextChange(t *testing.T) {
	_, m := mapNewFile(t)
	file, err := hold(m)
	must(t, err)
	defer file.Release()
	for trusted := 0; trusted < 20; {
		if before, err := file.settledStamp(); !errors.Is(err, ErrChanged) {
			must(t, err, os.Truncate(m.Path, 0), os.Truncate(m.Path, 6))
			if after, _ := file.Stamp(); after == before {
				t.Fatal("a truncation did not show")
			}
			trusted++
		}
	}
}
