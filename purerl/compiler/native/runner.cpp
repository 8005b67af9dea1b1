// Runs a program without Python. A step is a function's address, followed by its arguments.
// `steps.py` writes the same layouts as the structs here.

namespace at::native::cpublas {
// oneDNN's micro-kernel: C (+)= A @ B for row-major float32, on one thread. Its header, with all
// that it includes, would take longer to compile than this file.
void brgemm(int64_t rows, int64_t columns, int64_t inner, int64_t lda, int64_t ldb, int64_t ldc,
            bool add, const float* a, const float* b, float* c, bool is_vnni);
}

struct Step {
  void (*function)(const void* arguments);
  void operator()() const { function(this + 1); }
};

struct Repeat {
  const int64_t* times;
  const Step* steps[];  // Ends with a null.
};

struct Concurrent {
  int64_t count;
  const Step* steps[];
};

struct Callback {
  bool (*fails)();
};

struct Matrix {
  float* data;
  int64_t batch_stride, row_stride, column_stride;
  Matrix from(int64_t batch, int64_t row, int64_t column) const {
    return {data + batch * batch_stride + row * row_stride + column * column_stride, batch_stride,
            row_stride, column_stride};
  }
  Matrix transposed() const { return {data, batch_stride, column_stride, row_stride}; }
  bool is_row_major(int64_t columns) const { return column_stride == 1 && row_stride >= columns; }
};

struct Matmul {
  int64_t batches, rows, inner, columns, row_blocks, column_blocks, threads;
  Matrix left, right, out;
};

// The blocks of a matmul, which fit in a core's own caches.
constexpr int64_t ROWS = 256, INNER = 256, COLUMNS = 256;

// Flattened, the transposition of a whole tile stays in registers.
[[gnu::flatten]] static void copy(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  if (to.column_stride != 1) from = from.transposed(), to = to.transposed(), std::swap(rows, columns);
  if (from.row_stride == 1 && to.column_stride == 1)
    at::vec::transpose_mxn<float>(from.data, from.column_stride, to.data, to.row_stride, columns, rows);
  else
    for (int64_t i = 0; i < rows; i++)
      for (int64_t j = 0; j < columns; j++) *to.from(0, i, j).data = *from.from(0, i, j).data;
}

static Matrix row_major(Matrix block, int64_t rows, int64_t columns, float* scratch) {
  if (block.is_row_major(columns)) return block;
  Matrix copied = {scratch, 0, columns, 1};
  copy(block, copied, rows, columns);
  return copied;
}

static void multiply(Matrix left, Matrix right, Matrix out, int64_t rows, int64_t inner, int64_t columns) {
  struct alignas(64) Scratch { float left[ROWS * INNER], right[INNER * COLUMNS], out[ROWS * COLUMNS]; };
  static thread_local std::unique_ptr<Scratch> scratch(new Scratch);
  for (int64_t i = 0; i < rows; i += ROWS)
    for (int64_t j = 0; j < columns; j += COLUMNS) {
      int64_t m = std::min(ROWS, rows - i), n = std::min(COLUMNS, columns - j);
      Matrix c = out.is_row_major(n) ? out.from(0, i, j) : Matrix{scratch->out, 0, n, 1};
      for (int64_t k = 0; k < inner; k += INNER) {
        int64_t depth = std::min(INNER, inner - k);
        Matrix a = row_major(left.from(0, i, k), m, depth, scratch->left);
        Matrix b = row_major(right.from(0, k, j), depth, n, scratch->right);
        at::native::cpublas::brgemm(m, n, depth, a.row_stride, b.row_stride, c.row_stride, k > 0,
                                    a.data, b.data, c.data, false);
      }
      if (!out.is_row_major(n)) copy(c, out.from(0, i, j), m, n);
    }
}

extern "C" void matmul(const Matmul& x) {
  int64_t blocks = x.row_blocks * x.column_blocks, count = x.batches * blocks;
  purerl_share_out(x.threads, [=](int64_t share) {
    for (int64_t k = count * share / x.threads; k < count * (share + 1) / x.threads; k++) {
      int64_t batch = k / blocks, r = k % blocks / x.column_blocks, c = k % x.column_blocks;
      int64_t i = x.rows * r / x.row_blocks, rows = x.rows * (r + 1) / x.row_blocks - i;
      int64_t j = x.columns * c / x.column_blocks, columns = x.columns * (c + 1) / x.column_blocks - j;
      multiply(x.left.from(batch, i, 0), x.right.from(batch, 0, j), x.out.from(batch, i, j), rows, x.inner, columns);
    }
  });
}

extern "C" void repeat(const Repeat& loop) {
  for (int64_t left = *loop.times; left > 0; left--)
    for (auto step = loop.steps; *step; step++) (**step)();
}

extern "C" void concurrent(const Concurrent& block) {
  purerl_share_out(block.count, [&](int64_t index) { (*block.steps[index])(); });
}

extern "C" void python(const Callback& callback) {
  bool before = std::exchange(beside_torch, true), failed = callback.fails();
  beside_torch = before;
  if (failed) throw std::runtime_error("callback");
}

// Returns the error's message, if there is one.
extern "C" const char* run(const Step& step) {
  static thread_local std::string message;
  try {
    step();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}
