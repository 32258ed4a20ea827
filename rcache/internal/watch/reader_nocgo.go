//go:build !cgo

package watch

import (
	"errors"
	"fmt"
)

var errNoReader = fmt.Errorf("watching memory needs a C thread; build with CGO_ENABLED=1: %w", errors.ErrUnsupported)

func startReader(int) (*queue, error) { return nil, errNoReader }
