package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/trial"
)

// A FileReport says how each registrar took each way of mapping a file.
type FileReport struct {
	Path       string `json:"path"`
	Bytes      int64  `json:"bytes"`
	TrialBytes int    `json:"trial_bytes"`
	Backing    string `json:"backing"`
	Filesystem string `json:"filesystem,omitempty"`
	Writable   bool   `json:"writable"` // this user could open it O_RDWR

	Registrars []Registrar     `json:"registrars"`
	Ways       []Way           `json:"ways"`
	Findings   report.Findings `json:"findings"`
}

// A Registrar was tried, unless it is unavailable.
type Registrar struct {
	Name        string `json:"name"`
	Device      string `json:"device,omitempty"`
	Unavailable string `json:"unavailable,omitempty"`

	open *trial.Registrar
}

// A Way is a row of the matrix.
type Way struct {
	Mapping  string  `json:"mapping"`
	Scratch  bool    `json:"scratch"` // a scratch file stood in
	NotTried string  `json:"not_tried,omitempty"`
	Trials   []Trial `json:"trials"`
}

// A Trial is a cell of the matrix.
type Trial struct {
	Registrar   string        `json:"registrar"`
	Write       bool          `json:"write"`
	Nanoseconds time.Duration `json:"ns,omitempty"`
	Error       string        `json:"error,omitempty"`

	err error
}

// File maps a file in each way, and registers each mapping with each registrar
// that this machine has. It does not change the file.
func File(path string) (*FileReport, error) {
	self, err := proc.Self()
	if err != nil {
		return nil, err
	}
	t, err := openTarget(path, self.Lockable())
	if err != nil {
		return nil, err
	}
	defer t.close()
	var m access.Mapping
	err = trial.WithMapping(int(t.file.Fd()), t.length, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_NORESERVE, func(b []byte) (err error) {
		m, err = access.Query(uintptr(unsafe.Pointer(&b[0])))
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("%s cannot be mapped: %w", path, err)
	}
	rep := &FileReport{
		Path: path, Bytes: t.size, TrialBytes: t.length, Writable: t.writable,
		Backing: m.Backing().String(), Filesystem: m.Filesystem,
	}
	for _, kind := range trial.Kinds {
		r := Registrar{Name: kind.Name}
		if r.open, err = kind.Open(); err == nil {
			defer r.open.Close() //nolint:errcheck // nothing is registered by then
			r.Device = r.open.Device
		}
		r.Unavailable = report.ErrorText(err)
		rep.Registrars = append(rep.Registrars, r)
	}
	available := slices.DeleteFunc(slices.Clone(rep.Registrars), func(r Registrar) bool { return r.open == nil })
	for _, w := range ways {
		rep.Ways = append(rep.Ways, t.try(w, available))
	}
	rep.Findings = rep.conclude(m.Backing(), self.Lockable()).WorstFirst()
	return rep, nil
}

func (t *target) try(w way, registrars []Registrar) Way {
	row := Way{Mapping: w.name, Trials: []Trial{}}
	for _, r := range registrars {
		for _, flags := range []access.Flags{access.ReadOnly, access.ReadWrite} {
			// A mapping for each, since pinning changes a private one.
			b, scratch, err := t.mmap(w)
			if row.Scratch = scratch; err != nil {
				row.NotTried = err.Error()
				return row
			}
			elapsed, err := r.open.Try(b, flags)
			_ = unix.Munmap(b)
			row.Trials = append(row.Trials, Trial{r.Name, flags.Writes(), elapsed, report.ErrorText(err), err})
		}
	}
	return row
}

func (r *FileReport) trials(w way) []Trial { return r.Ways[slices.Index(ways, w)].Trials }

// refusers returns the registrars that took anonymous memory, and refused a way in a trial that passes a test.
func (r *FileReport) refusers(w way, test func(Trial) bool) (names []string) {
	for i, cell := range r.trials(w) {
		if control := r.trials(anonymous); cell.err != nil && test(cell) && i < len(control) && control[i].err == nil {
			names = append(names, cell.Registrar)
		}
	}
	return names
}

func (r *FileReport) conclude(backing access.Backing, lockable proc.Limit) report.Findings {
	writing := func(cell Trial) bool { return cell.Write }
	refused := func(names []string, what string) []string {
		return report.If(len(names) > 0, strings.Join(names, " and ")+" refused "+what+" when asked for write access.")
	}
	// Where the user may write the file, it is up to the program whether it is mapped read-only.
	readOnly, refusers := readOnlyFinding(backing != access.DiskFile), r.refusers(sharedReadOnly, writing)
	readOnly.Observed = refused(refusers, "the read-only mapping")
	if r.Writable {
		readOnly.Severity, readOnly.Title = report.Note, "Mapped read-only, this file cannot be registered for writing"
	} else {
		readOnly.Remedy = "This user may not open the file for writing. " + readOnly.Remedy
		if backing != access.DiskFile && slices.Contains(refusers, trial.VerbsName) {
			readOnly.Severity = report.Problem
		}
	}
	disk := diskFileFinding()
	disk.Observed = report.If(backing == access.DiskFile, refused(r.refusers(sharedWritable, writing), "the shared, writable mapping")...)

	oldKernel := oldKernelFinding(report.Problem)
	faulted := r.refusers(sharedReadOnly, func(cell Trial) bool { return !cell.Write && errors.Is(cell.err, unix.EFAULT) })
	oldKernel.Observed = report.If(slices.Contains(faulted, trial.VerbsName),
		"On Linux "+proc.Kernel()+", verbs refused the read-only mapping with only read access asked for.")

	control := report.Finding{
		ID: "registrar-fails", Severity: report.Warning, Title: "A registrar refuses ordinary memory too",
		Inferred: "Its refusals say nothing about the file.", Remedy: "Run `pinpool doctor`.",
	}
	for _, cell := range r.trials(anonymous) {
		if cell.err != nil && cell.Write {
			control.Observed = append(control.Observed, cell.Registrar+" refused anonymous memory: "+cell.Error+".")
		}
	}
	memlock := memlockFinding(lockable, slices.ContainsFunc(r.Registrars, func(r Registrar) bool { return r.Name == trial.VerbsName && r.open != nil }))
	memlock.Observed = report.If(uint64(r.Bytes) > uint64(lockable), append(memlock.Observed, "The file has "+report.Bytes(uint64(r.Bytes))+".")...)
	return report.Findings{readOnly, disk, oldKernel, control, memlock}.Observed()
}

// Print writes the report for a person.
func (r *FileReport) Print(page *report.Page) {
	page.Heading(fmt.Sprintf("%s: %s, %s on %s", r.Path, report.Bytes(uint64(r.Bytes)), r.Backing, cmp.Or(r.Filesystem, "an unknown file system")))
	header := []string{"MAPPED AS"}
	for _, registrar := range r.Registrars {
		switch {
		case registrar.Unavailable != "":
			page.Prose(fmt.Sprintf("Not tried with %s: %s.", registrar.Name, registrar.Unavailable))
			continue
		case registrar.Device != "":
			page.Prose(fmt.Sprintf("Tried with %s on %s.", registrar.Name, registrar.Device))
		}
		header = append(header, registrar.Name+" read", registrar.Name+" write")
	}
	if len(header) == 1 {
		page.Findings(r.Findings, "Nothing could be tried, since no registrar is available.")
		return
	}
	page.Heading("Time to register " + report.Bytes(uint64(r.TrialBytes)) + ", or the error")
	r.printMatrix(page, header)
	page.Findings(r.Findings, "Nothing seen here stands in the way of registration.")
}

func (r *FileReport) printMatrix(page *report.Page, header []string) {
	var rows [][]string
	notes := []string{"* On a scratch file beside it, so that the file itself is not changed."}
	for _, w := range r.Ways {
		row := []string{w.Mapping}
		if w.Scratch {
			row[0] += " *"
		}
		for _, cell := range w.Trials {
			row = append(row, cell.brief())
		}
		if w.NotTried != "" {
			row, notes = append(row, "not tried"), append(notes, "Not tried: "+w.NotTried+".")
		}
		rows = append(rows, row)
	}
	page.Table(header, rows)
	if slices.Contains(header, trial.UringName+" read") {
		notes = append(notes, "io_uring pins for writing whatever is asked, so its two columns agree.")
	}
	for _, note := range slices.Compact(notes) {
		page.Prose(note)
	}
}

func (t Trial) brief() string {
	if t.err == nil {
		return fmt.Sprintf("%.0f µs", float64(t.Nanoseconds)/1e3)
	}
	if errno, ok := errors.AsType[unix.Errno](t.err); ok {
		return unix.ErrnoName(errno)
	}
	return "refused"
}
