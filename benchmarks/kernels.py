"""Ten kernels that no benchmark model contains, each as plain loops and in NumPy.

A kernel's last parameter is its result.
"""

import numpy as np

SOURCES = {
    "stencil": """
def stencil(A: T.Buffer((130, 130, 130)), B: T.Buffer((128, 128, 128))):
    for i, j, k in T.grid(128, 128, 128):
        B[i, j, k] = 0.4 * A[i + 1, j + 1, k + 1] + 0.1 * (
            A[i, j + 1, k + 1] + A[i + 2, j + 1, k + 1] + A[i + 1, j, k + 1]
            + A[i + 1, j + 2, k + 1] + A[i + 1, j + 1, k] + A[i + 1, j + 1, k + 2]
        )
""",
    "distances": """
def distances(X: T.Buffer((500, 96)), Y: T.Buffer((1000, 96)), D: T.Buffer((500, 1000))):
    for i, j in T.grid(500, 1000):
        D[i, j] = T.float32(0)
        for k in range(96):
            difference = X[i, k] - Y[j, k]
            D[i, j] += difference * difference
        D[i, j] = T.sqrt(D[i, j])
""",
    "contraction": """
def contraction(
    A: T.Buffer((120, 80, 96)), B: T.Buffer((80, 64)), C: T.Buffer((96, 64)), D: T.Buffer((120, 64))
):
    for i, j in T.grid(120, 64):
        D[i, j] = T.float32(0)
        for k, l in T.grid(80, 96):
            D[i, j] += A[i, k, l] * B[k, j] * C[l, j]
""",
    "column_softmax": """
def column_softmax(X: T.Buffer((1024, 1024)), Y: T.Buffer((1024, 1024))):
    top = T.alloc_buffer((1,))
    total = T.alloc_buffer((1,))
    for j in range(1024):
        top[0] = T.min_value("float32")
        for i in range(1024):
            top[0] = T.max(top[0], X[i, j])
        total[0] = T.float32(0)
        for i in range(1024):
            Y[i, j] = T.exp(X[i, j] - top[0])
            total[0] += Y[i, j]
        for i in range(1024):
            Y[i, j] = Y[i, j] / total[0]
""",
    "integer_product": """
def integer_product(
    A: T.Buffer((300, 400), "int32"),
    B: T.Buffer((400, 500), "int32"),
    C: T.Buffer((300, 500), "int32"),
):
    for i, j in T.grid(300, 500):
        C[i, j] = T.int32(0)
        for k in range(400):
            C[i, j] += A[i, k] * B[k, j]
""",
    "corners": """
def corners(P: T.Buffer((1084, 1924)), R: T.Buffer((1080, 1920))):
    X = T.alloc_buffer((1082, 1922))
    Y = T.alloc_buffer((1082, 1922))
    xx = T.alloc_buffer((1,))
    yy = T.alloc_buffer((1,))
    xy = T.alloc_buffer((1,))
    for i, j in T.grid(1082, 1922):
        X[i, j] = P[i + 1, j + 2] - P[i + 1, j]
        Y[i, j] = P[i + 2, j + 1] - P[i, j + 1]
    for i, j in T.grid(1080, 1920):
        xx[0] = T.float32(0)
        yy[0] = T.float32(0)
        xy[0] = T.float32(0)
        for u, v in T.grid(3, 3):
            xx[0] += X[i + u, j + v] * X[i + u, j + v]
            yy[0] += Y[i + u, j + v] * Y[i + u, j + v]
            xy[0] += X[i + u, j + v] * Y[i + u, j + v]
        R[i, j] = xx[0] * yy[0] - xy[0] * xy[0] - 0.04 * (xx[0] + yy[0]) * (xx[0] + yy[0])
""",
    "min_plus": """
def min_plus(A: T.Buffer((400, 400)), B: T.Buffer((400, 400)), C: T.Buffer((400, 400))):
    for i, j in T.grid(400, 400):
        C[i, j] = T.max_value("float32")
        for k in range(400):
            C[i, j] = T.min(C[i, j], A[i, k] + B[k, j])
""",
    "covariance": """
def covariance(X: T.Buffer((4000, 200)), C: T.Buffer((200, 200))):
    mean = T.alloc_buffer((200,))
    Z = T.alloc_buffer((4000, 200))
    for j in range(200):
        mean[j] = T.float32(0)
        for k in range(4000):
            mean[j] += X[k, j]
    for k, j in T.grid(4000, 200):
        Z[k, j] = X[k, j] - mean[j] / 4000.0
    for i, j in T.grid(200, 200):
        C[i, j] = T.float32(0)
        for k in range(4000):
            C[i, j] += Z[k, i] * Z[k, j]
        C[i, j] = C[i, j] / 3999.0
""",
    "potential": """
def potential(P: T.Buffer((2000, 3)), M: T.Buffer((2000,)), V: T.Buffer((2000,))):
    for i in range(2000):
        V[i] = T.float32(0)
        for j in range(2000):
            x = P[i, 0] - P[j, 0]
            y = P[i, 1] - P[j, 1]
            z = P[i, 2] - P[j, 2]
            V[i] += M[j] / T.sqrt(x * x + y * y + z * z + 0.01)
""",
    "squared_error": """
def squared_error(A: T.Buffer((1500, 1000)), B: T.Buffer((1500, 1000)), E: T.Buffer((1,))):
    E[0] = T.float32(0)
    for i, j in T.grid(1500, 1000):
        E[0] += (A[i, j] - B[i, j]) * (A[i, j] - B[i, j])
""",
}


def stencil(a):
    x = slice(1, -1)
    around = a[:-2, x, x] + a[2:, x, x]
    for part in (a[x, :-2, x], a[x, 2:, x], a[x, x, :-2], a[x, x, 2:]):
        around += part
    around *= 0.1
    around += 0.4 * a[x, x, x]
    return around


def distances(x, y):
    """Through BLAS, as is usual, though that loses digits for points that are close."""
    squares = (-2 * x) @ y.T
    squares += (x * x).sum(1)[:, None]
    squares += (y * y).sum(1)
    return np.sqrt(squares, out=squares)


def contraction(a, b, c):
    """Factored, so that BLAS does it in half of the loops' multiplications."""
    return a.reshape(len(a), -1) @ (b[:, None] * c).reshape(-1, b.shape[1])


def column_softmax(x):
    y = x - x.max(0)
    np.exp(y, out=y)
    y /= y.sum(0)
    return y


def integer_product(a, b):
    return np.einsum("ik,kj->ij", a, b)  # faster than `@`, which has no BLAS for integers


def corners(p):
    def box(z):
        z = z[:-2] + z[1:-1] + z[2:]
        return z[:, :-2] + z[:, 1:-1] + z[:, 2:]

    x, y = p[1:-1, 2:] - p[1:-1, :-2], p[2:, 1:-1] - p[:-2, 1:-1]
    xx, yy, xy = box(x * x), box(y * y), box(x * y)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


def min_plus(a, b):
    return np.stack([(row[:, None] + b).min(0) for row in a])


def covariance(x):
    z = x - x.mean(0)
    return z.T @ z / (len(x) - 1)


def potential(p, m):
    squares = sum(np.square(np.subtract.outer(axis, axis)) for axis in p.T)
    return (1 / np.sqrt(squares + 0.01)) @ m


def squared_error(a, b):
    difference = (a - b).ravel()
    return np.dot(difference, difference).reshape(1)
