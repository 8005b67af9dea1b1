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
  float& at(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  Matrix from(int64_t batch, int64_t row, int64_t column) const {
    return {&at(row, column) + batch * batch_stride, batch_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, batch_stride, column_stride, row_stride}; }
  bool is_row_major(int64_t columns) const { return column_stride == 1 && row_stride >= columns; }
};

struct Matmul {
  int64_t batches, rows, inner, columns, row_parts, column_parts, threads;
  Matrix left, right, out;
};

using Vector = at::vec::Vectorized<float>;
// A matmul's blocks fit in a core's second cache, and a panel of the right one about in its first.
constexpr int64_t LANES = Vector::size(), BLOCK = 256, PANEL = 64, CACHE_LINE = 16;

// Flattened, the transposition of a whole tile stays in registers.
[[gnu::flatten]] static void copy(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  if (to.column_stride != 1)
    from = from.transposed(), to = to.transposed(), std::swap(rows, columns);
  for (int64_t i = 0; i < rows; i += LANES)
    for (int64_t j = 0; j < columns; j += LANES) {
      Matrix a = from.from(0, i, j), b = to.from(0, i, j);
      int64_t m = std::min(LANES, rows - i), n = std::min(LANES, columns - j);
      if (b.column_stride == 1 && a.column_stride == 1 && n == LANES)
        for (int64_t k = 0; k < m; k++) Vector::loadu(&a.at(k, 0)).store(&b.at(k, 0));
      else if (b.column_stride == 1 && a.row_stride == 1 && m == LANES && n == LANES)
        at::vec::transpose_mxn<float, LANES, LANES>(a.data, a.column_stride, b.data, b.row_stride);
      else if (b.column_stride == 1 && a.row_stride == 1)
        at::vec::transpose_mxn<float>(a.data, a.column_stride, b.data, b.row_stride, n, m);
      else
        for (int64_t k = 0; k < m; k++)
          for (int64_t l = 0; l < n; l++) b.at(k, l) = a.at(k, l);
    }
}

// One block: out (+)= left @ right. Rows that are far apart would share their sets in the cache.
static void multiply(Matrix left, Matrix right, Matrix out, int64_t rows, int64_t inner,
                     int64_t columns, bool add, float* scratch) {
  if (!left.is_row_major(inner)) {
    Matrix packed = {scratch + BLOCK * PANEL, 0, inner + CACHE_LINE, 1};
    copy(std::exchange(left, packed), packed, rows, inner);
  }
  bool packs = !right.is_row_major(columns) || (rows >= 32 && right.row_stride > 2 * PANEL);
  for (int64_t j = 0, most = packs ? PANEL : columns; j < columns; j += most) {
    int64_t width = std::min(most, columns - j);
    Matrix panel = packs ? Matrix{scratch, 0, width, 1} : right;
    if (packs) copy(right.from(0, 0, j), panel, inner, width);
    at::native::cpublas::brgemm(rows, width, inner, left.row_stride, panel.row_stride,
                                out.row_stride, add, left.data, panel.data, out.data + j, false);
  }
}

static void in_blocks(Matrix left, Matrix right, Matrix out, int64_t rows, int64_t inner,
                      int64_t columns) {
  struct alignas(64) Scratch {
    float operands[BLOCK * (PANEL + BLOCK + CACHE_LINE)], out[BLOCK * BLOCK];
  };
  static thread_local std::unique_ptr<Scratch> scratch(new Scratch);
  for (int64_t i = 0; i < rows; i += BLOCK)
    for (int64_t j = 0; j < columns; j += BLOCK) {
      int64_t m = std::min(BLOCK, rows - i), n = std::min(BLOCK, columns - j);
      Matrix sum = out.is_row_major(n) ? out.from(0, i, j) : Matrix{scratch->out, 0, n, 1};
      for (int64_t k = 0; k < inner; k += BLOCK)
        multiply(left.from(0, i, k), right.from(0, k, j), sum, m, std::min(BLOCK, inner - k), n,
                 k > 0, scratch->operands);
      if (!out.is_row_major(n)) copy(sum, out.from(0, i, j), m, n);
    }
}

extern "C" void matmul(const Matmul& x) {
  int64_t parts = x.row_parts * x.column_parts, count = x.batches * parts;
  purerl_share_out(x.threads, [=](int64_t share) {
    for (int64_t k = count * share / x.threads; k < count * (share + 1) / x.threads; k++) {
      int64_t batch = k / parts, r = k % parts / x.column_parts, c = k % x.column_parts;
      int64_t i = x.rows * r / x.row_parts, j = x.columns * c / x.column_parts;
      in_blocks(x.left.from(batch, i, 0), x.right.from(batch, 0, j), x.out.from(batch, i, j),
                x.rows * (r + 1) / x.row_parts - i, x.inner,
                x.columns * (c + 1) / x.column_parts - j);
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
