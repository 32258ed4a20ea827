package main

import (
	"errors"
	"fmt"
	"io"
	"os/signal"

	"github.com/spf13/cobra"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
)

const exitFindings = 3

const exitCodesHelp = `Exit codes: 0 no problem was found, 1 the check could not be made, 2 wrong usage,
3 a problem was found.`

// diagnosisFlags are those that inspect and doctor share.
type diagnosisFlags struct {
	json   bool
	failOn threshold
	label  string // starts each line of text
}

func (f *diagnosisFlags) add(cmd *cobra.Command) {
	f.failOn = threshold(report.Problem)
	cmd.Flags().BoolVar(&f.json, "json", false, "print one line of JSON")
	cmd.Flags().Var(&f.failOn, "fail-on", "exit with 3 on a finding this severe: problem, warning, note or never")
	// These commands leave nothing to clean up, so a signal may end them at once,
	// also while they wait for input or for a driver.
	cmd.PreRun = func(*cobra.Command, []string) { signal.Reset() }
}

// A threshold is the least severity that sets the exit code.
type threshold report.Severity

const never threshold = "never"

func (t *threshold) String() string { return string(*t) }
func (t *threshold) Type() string   { return "severity" }

func (t *threshold) Set(s string) error {
	switch report.Severity(s) {
	case report.Problem, report.Warning, report.Note, report.Severity(never):
		*t = threshold(s)
		return nil
	}
	return errors.New("want problem, warning, note or never")
}

// show prints a report in one write, so that ranks' lines do not cut into each
// other, and returns the exit code that its findings call for.
func show[R interface{ Print(*report.Page) }](cmd *cobra.Command, f *diagnosisFlags, rep R, findings report.Findings) (err error) {
	out := cmd.OutOrStdout()
	if f.json {
		err = report.WriteJSON(out, rep)
	} else {
		// mpirun gives each rank a terminal, whatever its own output is.
		page := report.Page{Colour: f.label == "" && report.WantsColour(out), Label: f.label}
		rep.Print(&page)
		_, err = io.WriteString(out, page.String())
	}
	if err == nil && f.failOn != never && findings.Reach(report.Severity(f.failOn)) {
		return exitError{code: exitFindings}
	}
	return err
}

// printable keeps control characters in names from reaching the terminal.
func printable(err error) error { return errors.New(report.Safe(err.Error())) }

func warn(cmd *cobra.Command, message string) {
	fmt.Fprintln(cmd.ErrOrStderr(), "pinpool:", report.Safe(message))
}

func misuse(cmd *cobra.Command, message string) error {
	return cmd.FlagErrorFunc()(cmd, errors.New(message))
}
