#!/bin/sh
# Runs a Python that can import this build's packmul. It needs test-env.sh.
# Files that need PyTorch or MLX get them, on another version of Python than the rest.
set -eu

export PYTHONPATH="$PACKMUL_TEST_RELEASE/python"
case "$* $PACKMUL_TEST_LINK_FLAGS" in
*/test_torch*.py* | */test_frameworks.py* | */test_transformers*.py* | */test_real_*.py*)
    exec "$PACKMUL_TOOLS/frameworks/bin/python" "$@"
    ;;
*/test_products.py*-fsanitize=* | */test_weights.py*-fsanitize=*)
    # At a random address, Python might lie where ASan keeps its heap.
    if setarch -R true 2>/dev/null; then
        # Python frees little at exit.
        exec setarch -R env LD_PRELOAD="$(${CC:-cc} -print-file-name=libasan.so)" \
            ASAN_OPTIONS="$ASAN_OPTIONS:detect_leaks=0" PYTHONMALLOC=malloc \
            PYTHONPATH="$PACKMUL_BUILD_DIR/python" python3 "$@"
    fi
    echo "addresses cannot be fixed here, so this runs without ASan"
    ;;
esac
exec python3 "$@"
