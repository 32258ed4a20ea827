package main

import (
	"bytes"
	"fmt"
	"os"
)

// secretVariable holds the secret of a verbs connection, unless a file does. A flag would show it to all users.
const secretVariable = "PINPOOL_SECRET"

const secretFileUsage = "read the shared secret from `FILE` (default: $" + secretVariable + ")"

func readSecret(file string) ([]byte, error) {
	if file == "" {
		return bytes.TrimSpace([]byte(os.Getenv(secretVariable))), nil
	}
	secret, err := os.ReadFile(file)
	if secret = bytes.TrimSpace(secret); err == nil && len(secret) == 0 {
		err = fmt.Errorf("%s holds no secret", file)
	}
	return secret, err
}
