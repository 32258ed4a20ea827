package safecopy

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"runtime/debug"
	"testing"

	"golang.org/x/sys/unix"
)

func TestCopySurvivesTruncation(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	want := bytes.Repeat([]byte{7}, 3<<20)
	if err := os.WriteFile(path, want, 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	mapped, err := unix.Mmap(int(file.Fd()), 0, len(want), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(mapped) }()

	got := make([]byte, len(want))
	if err := Copy(got, mapped); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("copy from a whole file: %v", err)
	}
	if err := Copy(mapped, got); !errors.Is(err, ErrFault) {
		t.Errorf("copy into read-only memory: %v, want ErrFault", err)
	}
	if err := os.Truncate(path, 10); err != nil {
		t.Fatal(err)
	}
	if err := Copy(got, mapped); !errors.Is(err, ErrFault) {
		t.Errorf("copy from a truncated file: %v, want ErrFault", err)
	}
	if err := CopyLarge(got, mapped, len(mapped)); !errors.Is(err, ErrFault) {
		t.Errorf("large copy from a truncated file: %v, want ErrFault", err)
	}
	if debug.SetPanicOnFault(false) {
		t.Error("the goroutine's fault setting was not restored")
	}
}
