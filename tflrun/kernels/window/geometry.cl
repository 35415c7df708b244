// Where tap `t` of the window of output pixel `row` lies, given the constants of Window.defines().

#define TAP_Y(row, t) (MOD(DIV(row, OUT_X), OUT_Y) * STRIDE_Y - BEFORE_Y + DIV(t, SIZE_X) * DILATION_Y)
#define TAP_X(row, t) (MOD(row, OUT_X) * STRIDE_X - BEFORE_X + MOD(t, SIZE_X) * DILATION_X)
#define TAP_INSIDE(row, t) (!PADDED || (WITHIN(TAP_Y(row, t), IN_Y) & WITHIN(TAP_X(row, t), IN_X)))
#define FIRST_TAP(row) ((DIV(row, OUT_Y * OUT_X) * IN_Y + TAP_Y(row, 0)) * IN_X + TAP_X(row, 0))
#define TAP_ROW(row, t) \
    (POINTWISE ? (row) : FIRST_TAP(row) + (DIV(t, SIZE_X) * DILATION_Y * IN_X + MOD(t, SIZE_X) * DILATION_X))
