"""The forms that a convolution's filters take on a CPU. The pass that chooses one and the lowering agree on them.

"taps" is [*kernel, inputs, outputs]. "winograd", for 3x3 kernels, is [16, inputs, outputs].
"""

import numpy as np

_ALONG_ONE_AXIS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
# Takes a filter's 9 taps to its 16 values in Winograd's form.
TO_WINOGRAD = np.kron(_ALONG_ONE_AXIS, _ALONG_ONE_AXIS)
