// Package cgroup finds a process's control groups, of version 1 or 2, and reads the limits on memory that they
// and their ancestors set.
package cgroup

import (
	"errors"
	"io/fs"
	"iter"
	"os"
	"path"
	"runtime"
	"slices"
	"strings"
)

// A Controller is the part of the kernel that limits one resource.
type Controller string

// The controllers that matter here.
const (
	Memory  Controller = "memory"
	HugeTLB Controller = "hugetlb"
	Devices Controller = "devices"
)

// Self is this process's directory in /proc. Unlike /proc/self, it works after the main thread has ended.
const Self = "/proc/thread-self"

// A Group is a cgroup. The zero Group stands for none, and has no limits.
type Group struct {
	Path string // its name, as in /proc/PID/cgroup
	Dir  string // where this process sees its files; "" if nowhere
	V1   bool

	mount string // the directory of its highest ancestor that can be seen
}

// Find returns the cgroup through which c governs the process whose directory in /proc is procDir, such as Self.
// It is no error if the kernel has no cgroups, or if their files are hidden.
func Find(procDir string, c Controller) (Group, error) {
	runtime.LockOSThread() // the thread that Self names must live until its files have been read
	defer runtime.UnlockOSThread()
	memberships, err := read(procDir + "/cgroup")
	if err != nil {
		return Group{}, err
	}
	// The kernel writes both files from the reader's point of view, so our mounts serve for any process.
	mounts, err := read(Self + "/mountinfo")
	return locate(memberships, mounts, c), err
}

// read returns "" for a file that is absent or forbidden.
func read(name string) (string, error) {
	text, err := os.ReadFile(name)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return "", nil
	}
	return string(text), err
}

func (c Controller) in(list string) bool { return slices.Contains(strings.Split(list, ","), string(c)) }

// membership reads the text of /proc/PID/cgroup. A controller is in version 2 unless version 1 has taken it.
func membership(text string, c Controller) (g Group) {
	for line := range strings.Lines(text) {
		switch fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3); {
		case len(fields) != 3:
		case c.in(fields[1]):
			return Group{Path: fields[2], V1: true}
		case fields[1] == "":
			g.Path = fields[2]
		}
	}
	return g
}

var unescape = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace

// locate picks the mount that shows most of the group's ancestors. A container's often begins at the group itself.
func locate(memberships, mountinfo string, c Controller) Group {
	g, deepest := membership(memberships, c), ""
	for line := range strings.Lines(mountinfo) {
		before, after, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " - ")
		mount, filesystem := strings.Split(before, " "), strings.Split(after, " ")
		if len(mount) < 5 || len(filesystem) < 3 {
			continue
		}
		if ours := g.V1 && filesystem[0] == "cgroup" && c.in(filesystem[2]) || !g.V1 && filesystem[0] == "cgroup2"; !ours {
			continue
		}
		root, point := strings.TrimSuffix(unescape(mount[3]), "/"), unescape(mount[4])
		below, inside := strings.CutPrefix(g.Path+"/", root+"/")
		if g.Path == "" || !inside || strings.HasPrefix(below, "../") || g.Dir != "" && len(below) <= len(deepest) {
			continue
		}
		dir := path.Join(point, below)
		if _, err := os.Stat(dir + "/cgroup.procs"); err == nil { // else another mount covers this one
			g.Dir, g.mount, deepest = dir, point, below
		}
	}
	return g
}

// lineage yields g and the ancestors that can be seen, from g upwards.
func (g Group) lineage() iter.Seq[Group] {
	return func(yield func(Group) bool) {
		for g := g; g.Dir != "" && yield(g) && len(g.Dir) > len(g.mount); {
			g.Path, g.Dir = path.Dir(g.Path), path.Dir(g.Dir)
		}
	}
}
