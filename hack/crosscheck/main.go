// Command crosscheck type-checks the kubectl plugin for the systems other than Linux that it is built for. It reads the
// source of every dependency, which takes seconds where compiling them for another system takes minutes.
package main

import (
	"fmt"
	"log"
	"os"

	"golang.org/x/tools/go/packages"
)

func main() {
	for _, system := range []string{"darwin", "windows"} {
		fmt.Println("Type-checking the plugin for", system)
		loaded, err := packages.Load(&packages.Config{Mode: packages.LoadAllSyntax, Env: append(os.Environ(), "GOOS="+system)}, "./cmd/wakeproxy")
		if err != nil {
			log.Fatal(err)
		}
		if packages.PrintErrors(loaded) > 0 {
			os.Exit(1)
		}
	}
}
