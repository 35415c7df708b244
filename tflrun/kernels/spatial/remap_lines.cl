// A pixel moves in chunks, of which the last overlaps the one before it rather than leave the pixel.
#define PIXEL (CHANNELS * (int)sizeof(T))
ROLLED for (int j = tile * DEPTH; j < MIN(tile * DEPTH + DEPTH, LINES); j++) {
    const int4 entry = lines(j, 0);
    ROLLED for (int copy = 0; copy < COPIES; copy++) {
        global T* to = output + (entry.z + copy) * (WIDTH * CHANNELS);
        for (int i = 0; i < WIDTH; i++, to += CHANNELS) {
            const int place = entry.y + offsets[i];
            if (LIMIT && (entry.x < 0 || !WITHIN(place, LIMIT))) {
                for (int c = 0; c < CHANNELS; c++) to[c] = fill;
                continue;
            }
            const global uchar* const from = (const global uchar*)(input + (entry.x + place));
            for (int b = 0; b < PIXEL; b += CHUNK) {
                const int at = MIN(b, PIXEL - CHUNK);
                STORE_ANYWHERE(CHUNK, LOAD_ANYWHERE(CHUNK, from + at), (global uchar*)to + at);
            }
        }
    }
}
#undef PIXEL
