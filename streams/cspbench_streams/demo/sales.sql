CREATE TABLE sales (
    product TEXT,
    season TEXT,
    price INTEGER,
    profit INTEGER,
    quantity INTEGER
);

INSERT INTO sales VALUES
    ('honey', 'summer', 44, 15, 25),
    ('cheese', 'winter', 31, 23, 37),
    ('cheese', 'spring', 29, 3, 36),
    ('bread', 'summer', 46, 18, 11),
    ('bread', 'spring', 55, 13, 24),
    ('cheese', 'summer', 60, 10, 40),
    ('honey', 'winter', 68, 20, 23),
    ('bread', 'winter', 47, 14, 50),
    ('cheese', 'spring', 52, 16, 12),
    ('honey', 'spring', 45, 4, 54),
    ('cheese', 'winter', 38, 6, 26),
    ('coffee', 'summer', 65, 12, 39),
    ('cheese', 'summer', 53, 17, 18),
    ('coffee', 'summer', 41, 21, 43),
    ('coffee', 'spring', 26, 5, 52),
    ('bread', 'winter', 50, 9, 42),
    ('coffee', 'winter', 42, 7, 53),
    ('bread', 'summer', 25, 11, 33),
    ('bread', 'spring', 27, 22, 10),
    ('bread', 'spring', 48, 8, 29);
